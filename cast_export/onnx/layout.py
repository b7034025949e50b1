"""File and tensor names of an ONNX export. Graph files are named like those of the Hub's ONNX models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cast_export.errors import InputError

VISION = Path("onnx/vision_encoder.onnx")
EMBEDDING = Path("onnx/embed_tokens.onnx")
DECODER = Path("onnx/decoder_model_merged.onnx")
GRAPHS = (VISION, EMBEDDING, DECODER)
TILE_AXIS = "real_tiles"  # the first output axis of a vision encoder that encodes each tile independently
# Full-precision output projections, which `swap_plan` needs for a reduced-precision graph.
PROJECTIONS = Path("cast/projections.safetensors")

# The transformers.js `dtype` of each precision, and the file name suffix that this dtype selects.
_DTYPES_AND_SUFFIXES = {
    "fp32": ("fp32", ""),
    "fp16": ("fp16", "_fp16"),
    "int8": ("q8", "_quantized"),
    "int4": ("q4", "_q4"),
    "int8-fp16": ("uint8", "_uint8"),  # transformers.js has no q8f16
    "int4-fp16": ("q4f16", "_q4f16"),
}
PRECISIONS = tuple(_DTYPES_AND_SUFFIXES)
# Their matmuls, attention and KV cache are float16, for which CUDA has every fused kernel.
FLOAT16_PRECISIONS = ("fp16", "int8-fp16", "int4-fp16")
# The argument order of each processor, by the model types that transformers.js 4.4 runs. It has no class for
# LLaVA-NeXT or InternVL, and omits Qwen3-VL's `deepstack_embeds` and Gemma 3's `token_type_ids`.
JAVASCRIPT_PROCESSOR_ARGUMENTS = {
    "idefics3": "text, image",
    "smolvlm": "text, image",
    "llava": "image, text",
    "qwen2_vl": "text, image",
    "qwen2_5_vl": "text, image",
}


@dataclass(frozen=True)
class GraphSet:
    """The three graphs of one precision."""

    precision: str
    javascript_dtype: str
    suffix: str

    def get_path(self, graph: Path) -> Path:
        """Return the path in the export of `graph`, which is one of `GRAPHS`."""
        return graph.with_stem(graph.stem + self.suffix)


def make_graph_sets(precisions: Sequence[str]) -> list[GraphSet]:
    """Return the graph sets of an export with `precisions`. A single precision's files have no suffix."""
    return [
        GraphSet(precision, *_DTYPES_AND_SUFFIXES[precision if len(precisions) > 1 else "fp32"])
        for precision in precisions
    ]


def parse_precisions(precision: str | Sequence[str]) -> tuple[str, ...]:
    """Return the distinct names in `precision`, in order. Raise `InputError` for an unknown name, or none."""
    names = list(precision) if precision and isinstance(precision, list | tuple) else [precision]
    for name in names:
        if name not in PRECISIONS:
            raise InputError(f"Unknown precision={name!r}. Use one of {', '.join(PRECISIONS)}.")
    return tuple(dict.fromkeys(map(str, names)))


def get_data_path(graph_path: Path) -> Path:
    """Return the path of the external data file for `graph_path`."""
    return graph_path.with_suffix(".onnx_data")


def get_projection_name(layer_index: int) -> str:
    return f"layers.{layer_index}.o_proj.weight"


def get_bias_name(layer_index: int) -> str:
    return f"layers.{layer_index}.o_proj.bias"
