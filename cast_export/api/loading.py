"""Load a model for calibration, hooks or generation."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cast_export.architectures.source import resolve_model_source
from cast_export.options import RuntimeOptions, SourceOptions

if TYPE_CHECKING:
    from cast_export.inference.model import Model


def load(
    model: str | Path,
    *,
    device: str = "auto",
    dtype: str = "auto",
    processor_args: Mapping[str, Any] | None = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
) -> "Model":
    """Load a model. The result's `network` and `processor` are the transformers objects.

    Args:
        model: A Hub id or a model directory.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto" for every GPU.
        dtype: The dtype to compute in: "float32", "bfloat16", "float16" or "auto".
        processor_args: Keywords for the model's processor, such as `{"do_image_splitting": False}`.
        revision: The Hub branch, tag or commit of `model`.
        adapter: A TOML file that describes the model's family, instead of the built-in adapter.
        trust_remote_code: Whether the model's own Python code may run.
    """
    source = resolve_model_source(model, SourceOptions(revision, adapter, trust_remote_code))
    from cast_export.inference.model import load_model

    return load_model(source, RuntimeOptions(device, dtype, processor_args or {}))
