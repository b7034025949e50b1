"""Write and verify the ONNX export of a baked checkpoint or of a base model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cast_export.architectures import identify_family
from cast_export.architectures.source import ModelSource, register_base_model
from cast_export.pipelines.output import Output, write_metadata
from cast_export.plan import Plan
from cast_export.record import PLAN_FILE, Record
from cast_export.report.page import CaptionExample

if TYPE_CHECKING:
    from cast_export.verification.verifier import Verifier


def write_export(
    baked_directory: Path,
    staged_directory: Path,
    output_directory: Path,
    verifier: Verifier,
    precisions: Sequence[str],
    *,
    fused: bool = True,
    examples: Sequence[CaptionExample] = (),
) -> Output:
    """Write the graphs and their metadata. Raise `CheckFailed` if they fail verification.

    Args:
        baked_directory: The checkpoint to export.
        staged_directory: The empty directory to write to.
        output_directory: The path at which the caller publishes `staged_directory`.
        verifier: Holds the base model and its reference outputs.
        precisions: The precisions of the exported weights.
        fused: Whether to use ONNX Runtime's fused operators.
        examples: Images and captions to embed in the report.
    """
    from cast_export.binding import drop_unbound_effect
    from cast_export.onnx.export import write_onnx

    baked_record = Record.load(baked_directory)
    details = write_onnx(
        baked_directory,
        staged_directory,
        precision=precisions,
        fused=fused,
        base=verifier.base,
        prompt_template=verifier.family.prompt_template,
    )
    record = Record("onnx", baked_record.base, details)
    record.save(staged_directory)  # the runtime reads the precisions from it
    verification = verifier.verify_onnx(staged_directory, precisions)
    plan = drop_unbound_effect(Plan.load(baked_directory / PLAN_FILE), baked_record.base)
    return write_metadata(Output(output_directory, record, plan, verification), staged_directory, examples)


def write_unsteered_export(
    source: ModelSource,
    staged_directory: Path,
    output_directory: Path,
    precisions: Sequence[str],
    *,
    fused: bool = True,
) -> Output:
    """`write_export` for the base model `source`. The graphs are verified against transformers."""
    family = identify_family(source)
    family.require_loadable()
    from cast_export.checkpoints.native import open_native_source, require_weights
    from cast_export.onnx.export import make_zero_plan, require_exportable_source, write_unsteered_onnx
    from cast_export.verification.verifier import Verifier

    with open_native_source(source) as native:
        require_exportable_source(native, family.prompt_template)  # before the weights are downloaded
        require_weights(native)
        details = write_unsteered_onnx(
            native,
            staged_directory,
            precision=precisions,
            fused=fused,
            prompt_template=family.prompt_template,
        )
        record = Record("onnx", register_base_model(source), details)
        record.save(staged_directory)
        plan = make_zero_plan(native)
        verifier = Verifier(native, family, plan, for_onnx=True)
        verification = verifier.verify_onnx(staged_directory, precisions, is_steered=False)
    return write_metadata(Output(output_directory, record, plan, verification), staged_directory)
