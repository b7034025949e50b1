"""Build a model's three graphs from its config and weights. The model is never loaded or traced."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from transformers import AutoConfig

from cast_export.architectures.config import MARKER, read_config
from cast_export.architectures.layout import build_meta_model
from cast_export.architectures.source import ModelSource, find_base_model
from cast_export.binding import require_fingerprint
from cast_export.checkpoints.auxiliary_files import read_license, scrub_local_paths, write_auxiliary_files
from cast_export.checkpoints.fingerprint import fingerprint_checkpoint
from cast_export.checkpoints.keys import map_parameter_keys
from cast_export.checkpoints.shards import merge_shards, read_shards
from cast_export.checkpoints.tying import has_untied_head, untie_head
from cast_export.errors import InputError
from cast_export.onnx import layout
from cast_export.onnx.graphs.decoder import DECODER_TYPES, build_decoder, build_embedding
from cast_export.onnx.graphs.graph import OPSET, write_graph
from cast_export.onnx.graphs.layers import LayerBuilder
from cast_export.onnx.graphs.vision import LLAVA_VISION_TOWERS, VISION_BUILDERS
from cast_export.onnx.javascript import write_javascript_settings
from cast_export.onnx.prompt_template import PROMPT_TEMPLATE_KEY
from cast_export.plan import Plan, compute_weight_signature
from cast_export.record import PLAN_FILE, RECORD_FILE, Record
from cast_export.schemas import ExportSummary, FoldSummary
from cast_export.utils.progress import track_progress

# Other routes store the steering outside the o_proj bias, so their export reads the base model.
_SAME_SIZE_ROUTES = ("existing_bias", "attention_bias", "redeclare")


def write_onnx(
    baked: Path,
    output_directory: Path,
    *,
    precision: str | Sequence[str] = "fp32",
    fused: bool = True,
    base: ModelSource | None = None,
    prompt_template: str | None = None,
) -> dict[str, Any]:
    """Write the graphs, config and processor of an export, and return its record's `details`.

    Args:
        baked: The baked checkpoint's directory.
        output_directory: An empty directory.
        precision: One or more of `layout.PRECISIONS`.
        fused: Whether to use ONNX Runtime's fused operators.
        base: The base model, if it is no longer where the record locates it.
        prompt_template: The adapter's prompt template, which is returned in `details`.
    """
    precisions = layout.parse_precisions(precision)
    record = Record.load(baked)
    if record.kind != "checkpoint":
        raise InputError(f"{baked} is not a baked checkpoint. Give the output directory of `bake` or `fold`.")
    baked_source = source = ModelSource(baked.name, baked)
    require_exportable_source(baked_source, prompt_template)
    fold_summary = FoldSummary.from_dict(record.details, str(baked / RECORD_FILE))
    if fold_summary.route not in _SAME_SIZE_ROUTES:
        source = (base or find_base_model(record.base)).download_weights()
    weights = _CheckpointWeights(source)
    biases = None
    if source is not baked_source:
        plan = Plan.load(baked / PLAN_FILE)
        plan.require_shape(*_get_plan_shape(weights.model))
        plan.require_weights(weights.compute_signature())
        require_fingerprint(plan, fingerprint_checkpoint(source.directory, weights.model))
        biases = [
            weights.read_array(weight) @ offset.astype(np.float64)
            for weight, offset in zip(weights.projections, plan.offsets, strict=True)
        ]
    summary = _write_files(weights, biases, baked_source, output_directory, precisions, fused)
    return _complete_details(summary, fold_summary.license, prompt_template)


def write_unsteered_onnx(
    source: ModelSource,
    output_directory: Path,
    *,
    precision: str | Sequence[str] = "fp32",
    fused: bool = True,
    prompt_template: str | None = None,
) -> dict[str, Any]:
    """`write_onnx` for the base model `source`, a result of `open_native_source`."""
    precisions = layout.parse_precisions(precision)
    require_exportable_source(source, prompt_template)
    summary = _write_files(_CheckpointWeights(source), None, source, output_directory, precisions, fused)
    summary = summary.model_copy(update={"is_steered": False})
    return _complete_details(summary, read_license(source.original or source), prompt_template)


def make_zero_plan(source: ModelSource) -> Plan:
    """Return the plan of an unsteered export of `source`. It binds a later `swap_plan` to these weights."""
    weights = _CheckpointWeights(source)
    shifts = np.zeros(_get_plan_shape(weights.model), np.float32)
    return Plan(shifts, shifts[..., 0]).with_metadata(
        weight_signature=weights.compute_signature(),
        weight_fingerprint=fingerprint_checkpoint(source.directory, weights.model).to_dict(),
    )


def require_exportable_source(source: ModelSource, prompt_template: str | None) -> None:
    """Raise `InputError` unless `source` and its adapter's `prompt_template` can be exported."""
    if scrub_local_paths(prompt_template) != prompt_template:
        raise InputError(
            f"The adapter's prompt template {prompt_template!r} contains a local path, which an export's "
            "record must not store. Remove the path from the template."
        )
    # Checked before AutoConfig, which would offer to run the remote code of an unknown model type.
    _require_supported("model type", read_config(source)["model_type"], VISION_BUILDERS)
    require_exportable(AutoConfig.from_pretrained(source.directory))


def _write_files(
    weights: _CheckpointWeights,
    added_biases: Sequence[np.ndarray] | None,
    processor_source: ModelSource,
    output_directory: Path,
    precisions: Sequence[str],
    fused: bool,
) -> ExportSummary:
    model = weights.model
    graph_builders = {
        layout.DECODER: lambda graph: build_decoder(
            LayerBuilder(graph, weights.read_array, "decoder"), model, added_biases
        ),
        layout.EMBEDDING: lambda graph: build_embedding(
            LayerBuilder(graph, weights.read_array, "decoder"), model
        ),
        layout.VISION: lambda graph: VISION_BUILDERS[model.config.model_type](
            LayerBuilder(graph, weights.read_array, "vision"), model.model
        ),
    }
    graph_sets = layout.make_graph_sets(precisions)
    for graph_set, path in track_progress(
        list(product(graph_sets, graph_builders)), "Writing graphs", unit="graph"
    ):
        with write_graph(output_directory / graph_set.get_path(path), graph_set.precision, fused) as graph:
            graph_builders[path](graph)
    if set(precisions) != {"fp32"}:
        (output_directory / layout.PROJECTIONS).parent.mkdir(exist_ok=True)
        projection_tensors = {
            layout.get_projection_name(index): weights.load_tensor(weight)
            for index, weight in enumerate(weights.projections)
        }
        (output_directory / layout.PROJECTIONS).write_bytes(save(projection_tensors))
    config = weights.config | {MARKER: {"route": "onnx"}}
    write_auxiliary_files(processor_source, config, output_directory, needs_own_code=False)
    write_javascript_settings(output_directory, graph_sets)
    graph_bytes = sum(file.stat().st_size for file in (output_directory / layout.DECODER).parent.iterdir())
    return ExportSummary(
        precision=precisions[0],
        precisions=tuple(precisions),
        fused=fused,
        opset=OPSET,
        graph_bytes=graph_bytes,
    )


def _complete_details(
    summary: ExportSummary, license_fields: dict[str, Any] | None, prompt_template: str | None
) -> dict[str, Any]:
    details = summary.model_copy(update={"license": license_fields}).to_dict()
    return details | ({PROMPT_TEMPLATE_KEY: prompt_template} if prompt_template else {})


class _CheckpointWeights:
    """A checkpoint's model on the meta device, and its stored tensors, keyed by that model's parameters."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.config, shards = read_config(source), read_shards(source.directory)
        self.model = build_meta_model(AutoConfig.from_pretrained(source.directory))
        if has_untied_head(self.model, shards):
            self.config = untie_head(self.config)
            self.model = build_meta_model(type(self.model.config).from_dict(deepcopy(self.config)))
        tensors = merge_shards(shards)
        keys = map_parameter_keys(self.model, tensors)
        self.projections = [block.self_attn.o_proj.weight for block in self.model.get_decoder().layers]
        self._names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        # Tied parameters are one object, so either name finds the tensor.
        self._tensors = {
            id(parameter): tensors[keys[name]]
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if name in keys
        }

    def load_tensor(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return the value of the meta-device `parameter`, in its shape and its stored dtype."""
        weight = self._tensors.get(id(parameter))
        if weight is None or weight.shape != parameter.shape:
            raise InputError(
                f"{self.source.name} has no {self._names[id(parameter)]} of the shape that its config.json "
                "specifies. Download or bake the model again."
            )
        return weight.load()

    def read_array(self, parameter: torch.Tensor) -> np.ndarray:
        """Return the value of the meta-device `parameter` as a float32 array."""
        return self.load_tensor(parameter).float().numpy()

    def compute_signature(self) -> list[list[float]]:
        return compute_weight_signature(self.read_array(weight)[0].copy() for weight in self.projections)


def _get_plan_shape(model: Any) -> tuple[int, int, int]:
    decoder = model.get_decoder()
    return len(decoder.layers), decoder.config.num_attention_heads, decoder.layers[0].self_attn.head_dim


def require_exportable(config: Any) -> None:
    """Raise `InputError` unless every component of the transformers `config` has a graph builder."""
    _require_supported("model type", config.model_type, VISION_BUILDERS)
    _require_supported("decoder", config.text_config.model_type, DECODER_TYPES)
    if config.model_type in ("llava", "llava_next"):
        _require_supported("vision tower", config.vision_config.model_type, LLAVA_VISION_TOWERS)
    rope_type = config.text_config.rope_parameters.get("rope_type", "default")
    # Dynamic scaling starts only past max_position_embeddings, where the runtime stops.
    _require_supported("rotary scaling", rope_type, ("default", "linear", "llama3", "yarn", "dynamic"))


def _require_supported(component: str, type_name: str, supported: Collection[str]) -> None:
    if type_name not in supported:
        raise InputError(
            f"The {component} {type_name} has no ONNX export. Supported: {', '.join(supported)}. "
            "Use the baked checkpoint instead."
        )
