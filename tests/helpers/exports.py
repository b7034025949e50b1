"""Bake and export tiny models without calibrating or verifying them."""

import re

import numpy as np
import onnx
from PIL import Image

from cast_export.architectures.source import register_base_model, resolve_model_source
from cast_export.onnx.export import write_onnx
from cast_export.plan import Plan
from cast_export.record import PLAN_FILE, Record
from tests.helpers.folding import fold_random_plan

TOLERANCE = 1e-4
FAMILIES = [
    *("idefics3", "smolvlm", "llava", "llava_phi3", "llava_next", "llava_next_mistral"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "internvl", "internvl_qwen3", "gemma3"),
]


def make_random_image(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 255, (height, width, 3), dtype=np.uint8))


def scale_initializers(directory, graph_prefix, name_pattern, factor):
    """Corrupt one graph of an export: multiply its large float initializers whose names match."""
    path = min(directory.glob(f"onnx/{graph_prefix}*.onnx"))
    model = onnx.load(path)
    for initializer in model.graph.initializer:
        array = onnx.numpy_helper.to_array(initializer)
        if re.search(name_pattern, initializer.name) and array.dtype.kind == "f" and array.size >= 32:
            initializer.CopyFrom(
                onnx.numpy_helper.from_array((array * factor).astype(array.dtype), initializer.name)
            )
    (data_path := path.with_suffix(".onnx_data")).unlink()
    onnx.save(model, path, save_as_external_data=True, location=data_path.name)


def write_plan_and_record(directory, plan, record):
    record.save(directory)
    plan.write(directory / PLAN_FILE)
    return directory


def fold_checkpoint(base, output_directory, plan=None):
    _, plan, details = fold_random_plan(base, output_directory, plan)
    return write_plan_and_record(
        output_directory, plan, Record("checkpoint", register_base_model(resolve_model_source(base)), details)
    )


def export_checkpoint(baked, output_directory, **options):
    output_directory.mkdir()
    details = write_onnx(baked, output_directory, **options)
    return write_plan_and_record(
        output_directory, Plan.load(baked / PLAN_FILE), Record("onnx", Record.load(baked).base, details)
    )
