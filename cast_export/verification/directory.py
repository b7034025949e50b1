"""Verify an output directory against the base model and plan that it records.

torch is imported only after the inputs are validated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cast_export.architectures import identify_family
from cast_export.architectures.config import require_unbaked
from cast_export.architectures.source import find_base_model, resolve_model_source
from cast_export.errors import InputError
from cast_export.onnx.prompt_template import read_prompt_template
from cast_export.options import RuntimeOptions, SourceOptions
from cast_export.plan import Plan
from cast_export.record import PLAN_FILE, RECORD_FILE, Record
from cast_export.schemas import ExportSummary

if TYPE_CHECKING:
    from cast_export.verification.result import Verification
    from cast_export.verification.verifier import Verifier


def verify_directory(
    directory: Path, base: str | Path | None, source_options: SourceOptions, runtime_options: RuntimeOptions
) -> Verification:
    """Return the verification of a checkpoint, LoRA or ONNX export. The arguments are `open_verifier`'s."""
    record = Record.load(directory)
    is_onnx = record.kind == "onnx"
    with open_verifier(
        directory, record, base, source_options, runtime_options, for_onnx=is_onnx
    ) as verifier:
        if is_onnx:
            summary = ExportSummary.from_dict(record.details, str(directory / RECORD_FILE))
            return verifier.verify_onnx(directory, summary.all_precisions, is_steered=summary.is_steered)
        if record.kind == "lora":
            return verifier.verify_lora(directory)
        from cast_export.checkpoints.native import require_weights

        source = resolve_model_source(directory, source_options)
        require_weights(source)
        return verifier.verify_checkpoint(source)


@contextmanager
def open_verifier(
    directory: Path,
    record: Record,
    base: str | Path | None,
    source_options: SourceOptions | None = None,
    runtime_options: RuntimeOptions | None = None,
    *,
    for_onnx: bool,
) -> Iterator[Verifier]:
    """Yield a `Verifier` for the base model and plan of `directory`.

    Args:
        directory: A baked checkpoint, a steering LoRA or an ONNX export.
        record: The record of `directory`.
        base: The base model's Hub id or directory, or None to locate it by `record`.
        source_options: The base model's `adapter` and `trust_remote_code`. If the adapter has no prompt
            template, the one stored in `directory` applies.
        runtime_options: The `device` and `dtype` of the comparison.
        for_onnx: Whether `verify_onnx` will be called.
    """
    source_options, runtime_options = source_options or SourceOptions(), runtime_options or RuntimeOptions()
    if record.kind not in ("checkpoint", "lora", "onnx"):
        raise InputError(
            f"{directory} holds no model. Give the output directory of `bake`, `fold` or `onnx`."
        )
    plan = Plan.load(directory / PLAN_FILE)
    source = replace(
        resolve_model_source(base) if base else find_base_model(record.base),
        adapter=Path(source_options.adapter) if source_options.adapter else None,
        trust_remote_code=source_options.trust_remote_code,
    )
    require_unbaked(source)
    family = identify_family(source)
    family.require_loadable()
    family = replace(family, prompt_template=family.prompt_template or read_prompt_template(directory))
    from cast_export.checkpoints.native import open_native_source, require_weights
    from cast_export.verification.verifier import Verifier

    with open_native_source(source) as native:
        require_weights(native)
        yield Verifier(native, family, plan, runtime_options.device, runtime_options.dtype, for_onnx=for_onnx)
