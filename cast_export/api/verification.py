"""Verify that a checkpoint or an ONNX export holds the steering of its plan."""

from pathlib import Path
from typing import TYPE_CHECKING

from cast_export.architectures.source import resolve_output_directory
from cast_export.options import RuntimeOptions, SourceOptions
from cast_export.verification.directory import verify_directory

if TYPE_CHECKING:
    from cast_export.verification.result import Verification


def verify(
    directory: str | Path,
    *,
    revision: str | None = None,
    base: str | Path | None = None,
    device: str = "auto",
    dtype: str = "auto",
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
) -> "Verification":
    """Compare a checkpoint, a LoRA or an ONNX export with its base model under hooks.

    Args:
        directory: The output directory of `bake`, `fold` or `export_onnx`, or its Hub id.
        revision: The Hub branch, tag or commit of `directory`.
        base: The base model's Hub id or directory, if it has moved since the bake.
        device: A torch device, or `auto`.
        dtype: The torch dtype of the comparison, or `auto` for float32 wherever the model fits in it.
        adapter: A custom adapter file. An ONNX export already stores its adapter's prompt template.
        trust_remote_code: Whether the model's own Python code may run.

    Raises:
        CheckFailed: The model differs from hook steering, or the plan is too weak to verify.
    """
    source_options = SourceOptions(adapter=adapter, trust_remote_code=trust_remote_code)
    local_directory = resolve_output_directory(directory, revision)
    verification = verify_directory(local_directory, base, source_options, RuntimeOptions(device, dtype))
    verification.require_passed(str(directory))
    return verification
