"""Export a baked checkpoint or a base model to ONNX."""

from collections.abc import Sequence
from pathlib import Path

from cast_export.architectures.config import MARKER, read_config
from cast_export.architectures.source import resolve_model_source, resolve_output_directory
from cast_export.errors import InputError
from cast_export.onnx.layout import parse_precisions
from cast_export.options import SourceOptions
from cast_export.pipelines.exporting import write_export, write_unsteered_export
from cast_export.pipelines.output import Output
from cast_export.record import Record
from cast_export.staging import stage_directory
from cast_export.verification.directory import open_verifier


def export_onnx(
    baked: str | Path,
    out: str | Path,
    *,
    precision: str | Sequence[str] = "fp32",
    fused: bool = True,
    overwrite: bool = False,
    revision: str | None = None,
    base: str | Path | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Output:
    """Export a model to ONNX. `out` is written only if the graphs pass verification.

    Args:
        baked: The output directory of `bake` or `fold`, or an unsteered model's directory, or a Hub id.
        out: The directory to write.
        precision: One or more of `fp32`, `fp16`, `int8`, `int4`, `int8-fp16` and `int4-fp16`.
        fused: Whether to use ONNX Runtime's fused operators. False uses only standard ONNX operators.
        overwrite: Whether to replace an earlier export at `out`.
        revision: The Hub branch, tag or commit of `baked`.
        base: The base model's Hub id or directory, if it has moved since the bake.
        adapter: A custom adapter file. Its prompt template is stored in the export.
        trust_remote_code: Whether the base model's own Python code may run during verification.

    Raises:
        CheckFailed: The graphs differ from hook steering, or from an unsteered model in transformers.
    """
    precisions = parse_precisions(precision)
    source_options = SourceOptions(revision=revision, adapter=adapter, trust_remote_code=trust_remote_code)
    source = resolve_model_source(baked, source_options)
    # Either sign of steering suffices, so that a steered model is never exported as an unsteered one.
    is_baked = Record.exists(source.directory) or MARKER in read_config(source)
    if is_baked and source.peft_directory:
        raise InputError(f"{baked} is an adapter of a steered model. Merge it into the base, and bake that.")
    if base and not is_baked:
        raise InputError(f"base={base} is for a baked checkpoint, and {baked} is unsteered. Leave it out.")
    with stage_directory(out, kind="onnx", overwrite=overwrite, inputs=[baked, base, adapter]) as staged:
        if not is_baked:
            return write_unsteered_export(source, staged, Path(out), precisions, fused=fused)
        directory = resolve_output_directory(baked, source.revision)
        with open_verifier(
            directory, Record.load(directory), base, source_options, for_onnx=True
        ) as verifier:
            return write_export(directory, staged, Path(out), verifier, precisions, fused=fused)
