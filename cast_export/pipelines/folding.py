"""Write a plan into a checkpoint, an ONNX export or a LoRA. Only the last loads the model, to verify it."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from cast_export.architectures import identify_family
from cast_export.architectures.config import require_unbaked
from cast_export.architectures.source import ModelSource, register_base_model, resolve_model_source
from cast_export.errors import InputError
from cast_export.options import OutputOptions
from cast_export.pipelines.output import Output, write_metadata
from cast_export.plan import Plan
from cast_export.record import Record, is_onnx_directory
from cast_export.schemas import FoldSummary
from cast_export.staging import stage_directory

if TYPE_CHECKING:
    from cast_export.folding import Route
    from cast_export.verification.result import Verification

logger = logging.getLogger(__name__)


def fold_plan(source: ModelSource, plan: Plan, options: OutputOptions, base: str | Path | None) -> Output:
    """Write `source` with `plan` folded in. `base` locates the base model of an ONNX `source`."""
    is_onnx = is_onnx_directory(source.directory)
    if options.format == "lora" and (is_onnx or options.route):
        raise InputError("format=lora takes a base model, and no route=NAME.")
    with stage_directory(
        options.directory,
        kind="onnx" if is_onnx else options.format,
        overwrite=options.overwrite,
        inputs=[*source.input_directories, *options.inputs],
    ) as staged_directory:
        verification = None
        if options.format == "lora":
            record, verification = _write_verified_lora(source, plan, staged_directory)
        elif is_onnx:
            record = _fold_into_export(source, plan, staged_directory, base)
        else:
            record = _fold_into_checkpoint(source, plan, staged_directory, options.route)
        from cast_export.binding import drop_unbound_effect

        output = Output(options.directory, record, drop_unbound_effect(plan, record.base), verification)
        return write_metadata(output, staged_directory)


def log_route(source: ModelSource, route: Route) -> None:
    """Log the method and cost of `route`, as a warning if a runtime would drop the steering."""
    from cast_export.folding import describe_fold

    summary = FoldSummary.from_dict(describe_fold(source, route), "The fold summary")
    message = f"{summary.family}: the fold {summary.method}. {summary.cost} {summary.warning or ''}"
    logger.log(logging.WARNING if summary.warning else logging.INFO, message.strip())


def _fold_into_export(
    source: ModelSource, plan: Plan, staged_directory: Path, base: str | Path | None
) -> Record:
    from cast_export.onnx.swap import swap_plan

    base_source = resolve_model_source(base) if base else None
    details = swap_plan(source.directory, plan, staged_directory, base=base_source)
    return Record("onnx", Record.load(source.directory).base, details)


def _write_verified_lora(
    source: ModelSource, plan: Plan, staged_directory: Path
) -> tuple[Record, Verification]:
    plan.require_gates()
    require_unbaked(source)
    family = identify_family(source)
    family.require_loadable()
    from cast_export.checkpoints.native import open_native_source
    from cast_export.folding.lora import write_lora
    from cast_export.verification.verifier import Verifier

    with open_native_source(source) as native_source:
        if native_source.original:
            raise InputError(
                f"{source.name} must be merged or converted before it loads, so format=lora would have no "
                "base model to name. Leave out format=lora."
            )
        details = write_lora(native_source, family, plan, staged_directory)
        verification = Verifier(native_source, family, plan).verify_lora(staged_directory)
    return Record("lora", register_base_model(source), details), verification


def _fold_into_checkpoint(
    source: ModelSource, plan: Plan, staged_directory: Path, route_name: str | None
) -> Record:
    require_unbaked(source)
    family = identify_family(source)
    from cast_export.checkpoints.native import open_native_source
    from cast_export.folding import select_route, write_checkpoint

    route = select_route(family, route_name, has_gates=plan.gates is not None)
    log_route(source, route)
    with open_native_source(source) as native_source:
        details = write_checkpoint(native_source, route, plan, staged_directory)
    return Record("checkpoint", register_base_model(source), details)
