"""Replace the plan of an ONNX export by rewriting its steering biases."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from cast_export.architectures.config import read_json
from cast_export.architectures.layout import build_meta_model
from cast_export.architectures.source import ModelSource, find_base_model
from cast_export.binding import require_fingerprint
from cast_export.checkpoints.auxiliary_files import save_processor_args, write_auxiliary_files
from cast_export.checkpoints.fingerprint import fingerprint_checkpoint, match_stored_fingerprints
from cast_export.checkpoints.native import open_native_source
from cast_export.errors import InputError
from cast_export.onnx import layout
from cast_export.onnx.javascript import write_javascript_settings
from cast_export.onnx.selection import read_graph_sets
from cast_export.plan import Plan, compute_weight_signature
from cast_export.record import PLAN_FILE, RECORD_FILE, Record
from cast_export.schemas import ExportSummary


def swap_plan(
    onnx_directory: Path, plan: Plan, output_directory: Path, *, base: ModelSource | None = None
) -> dict[str, Any]:
    """Write a copy of an export that is steered by `plan`, and return its record's `details`.

    Args:
        onnx_directory: The existing export.
        plan: The new plan, for the same base model.
        output_directory: An empty directory.
        base: The base model, if it is no longer where the record locates it.
    """
    record, old_plan = Record.load(onnx_directory), Plan.load(onnx_directory / PLAN_FILE)
    summary = ExportSummary.from_dict(record.details, str(onnx_directory / RECORD_FILE))
    plan.require_shape(*old_plan.shifts.shape)
    if plan.info.weight_fingerprint is not None:
        _require_same_base(plan, old_plan, lambda: base or find_base_model(record.base))
    graph_sets = read_graph_sets(onnx_directory)
    (output_directory / layout.DECODER).parent.mkdir()
    copied_paths = {layout.PROJECTIONS for graph_set in graph_sets if graph_set.precision != "fp32"}
    for graph_set in graph_sets:
        graph_paths = {graph_set.get_path(graph) for graph in layout.GRAPHS}
        decoder_path = graph_set.get_path(layout.DECODER)
        try:
            decoder = _replace_steering_biases(onnx_directory, decoder_path, old_plan, plan)
        except (OSError, DecodeError, SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"{onnx_directory} is corrupt ({error}). Export the model again.") from error
        ir.save(decoder, output_directory / decoder_path)
        copied_paths |= {*map(layout.get_data_path, graph_paths), *graph_paths} - {decoder_path}
    for path in sorted(copied_paths):
        if not (onnx_directory / path).is_file():
            raise InputError(f"{onnx_directory} is corrupt (it has no {path}). Export the model again.")
        (output_directory / path).parent.mkdir(exist_ok=True)
        shutil.copyfile(onnx_directory / path, output_directory / path)

    config = read_json(onnx_directory / "config.json")
    if old_plan.processor_args.keys() <= plan.processor_args.keys():
        write_auxiliary_files(
            ModelSource(onnx_directory.name, onnx_directory), config, output_directory, needs_own_code=False
        )
    else:  # the old plan set a processor argument that the new plan was measured without
        with open_native_source(base or find_base_model(record.base)) as original:
            write_auxiliary_files(original, config, output_directory, needs_own_code=False)
    save_processor_args(output_directory, plan.processor_args, trust_remote_code=False)
    write_javascript_settings(output_directory, graph_sets)
    return record.details if summary.is_steered else summary.model_copy(update={"is_steered": True}).to_dict()


def _require_same_base(plan: Plan, old_plan: Plan, find_base: Callable[[], ModelSource]) -> None:
    """Raise unless both plans are for one base model, which is read only if `old_plan` has no fingerprint."""
    if old_fingerprint := old_plan.info.weight_fingerprint:
        if not match_stored_fingerprints(plan.info.weight_fingerprint or {}, old_fingerprint):
            raise plan.make_mismatch_error()
        return
    with open_native_source(find_base()) as native:
        network = build_meta_model(AutoConfig.from_pretrained(native.directory))
        require_fingerprint(plan, fingerprint_checkpoint(native.download_weights().directory, network))


def _replace_steering_biases(
    onnx_directory: Path, decoder_path: Path, old_plan: Plan, plan: Plan
) -> ir.Model:
    decoder = ir.load(onnx_directory / decoder_path)
    initializers: Any = decoder.graph.initializers
    first_rows = []
    for layer_index, offset_delta in enumerate(plan.offsets.astype(np.float64) - old_plan.offsets):
        name = layout.get_projection_name(layer_index)
        if name in initializers:
            weight = initializers[name].const_value.numpy().T
        else:
            with safe_open(onnx_directory / layout.PROJECTIONS, framework="pt") as file:
                weight = file.get_tensor(name).float().numpy()
        first_rows.append(weight[0].copy())
        bias = initializers[layout.get_bias_name(layer_index)]
        new_bias = bias.const_value.numpy() + weight @ offset_delta
        bias.const_value = ir.tensor(new_bias.astype(np.float32), name=bias.name)
    plan.require_weights(compute_weight_signature(first_rows))
    return decoder
