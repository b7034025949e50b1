"""Calibrate, check, fold and verify."""

import gc
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cast_export.architectures import identify_family
from cast_export.architectures.config import require_unbaked
from cast_export.architectures.source import ModelSource, register_base_model, resolve_model_source
from cast_export.calibration.options import CalibrationOptions
from cast_export.datasets import Dataset, list_detected_labels
from cast_export.errors import CastError, InputError
from cast_export.options import OutputOptions
from cast_export.pipelines.acceptance import is_acceptable, require_acceptable
from cast_export.pipelines.calibration import CalibrationJob, PlanOptions
from cast_export.pipelines.checkpoint import CheckpointJob
from cast_export.pipelines.folding import log_route
from cast_export.pipelines.output import Output
from cast_export.pipelines.recovery import save_plan_beside, save_plan_on_failure
from cast_export.plan import Plan, apply_recipe_overrides
from cast_export.record import Record
from cast_export.report.page import CaptionExample
from cast_export.report.review import write_review
from cast_export.staging import stage_directory
from cast_export.utils import distributed

if TYPE_CHECKING:
    from cast_export.folding import Route

logger = logging.getLogger(__name__)


def bake_model(
    model: str | Path, input_plan: Plan | None, plan_options: PlanOptions, output_options: OutputOptions
) -> Output | None:
    """Write a verified checkpoint of `model`. Return None except on the main process.

    Args:
        model: A Hub id or a model directory.
        input_plan: A plan to check and fold. None calibrates one.
        plan_options: How to calibrate and check the plan.
        output_options: What to write.
    """
    dataset = plan_options.read_dataset()
    source = resolve_model_source(model, plan_options.source)
    require_unbaked(source)
    output_options = replace(output_options, inputs=(*source.input_directories, *output_options.inputs))
    directory, require_gain = output_options.directory, plan_options.check.require_gain

    def save_on_failure(plan: Plan) -> AbstractContextManager[None]:
        return nullcontext() if input_plan else save_plan_on_failure(plan, directory)

    with ExitStack() as stack:
        calibration, job = stack.enter_context(
            _open_jobs(source, dataset, input_plan, plan_options, output_options)
        )
        plan, examples = _compute_plan(calibration, job, plan_options, directory)
        written = None
        if job.fallback_route:
            with save_on_failure(plan):
                written = job.write_weights(plan) if distributed.is_main_process() else None
                if reason := distributed.all_gather(written and job.find_fallback_reason(written[0]))[0]:
                    logger.warning(reason)
                    job, written = job.with_fallback_route(reason), None
                    log_route(source, job.route)
                    plan, examples = _compute_plan(
                        replace(calibration, input_plan=plan), job, plan_options, directory
                    )
        is_accepted = not plan_options.check.is_enabled or is_acceptable(plan, require_gain=require_gain)
        if not distributed.is_main_process():
            if not is_accepted:
                require_acceptable(plan, require_gain=require_gain)
            return None
        output = Output(directory, Record("checkpoint", register_base_model(source)), plan)
        try:
            if not is_accepted:
                require_acceptable(plan, save_plan_beside(plan, directory), require_gain=require_gain)
            with save_on_failure(plan):
                output = job.complete_output(*(written or job.write_weights(plan)), examples)
                stack.close()  # publishes the outputs, which can still be refused
        except CastError:
            if review_directory := _write_review(calibration, output, examples, output_options):
                logger.info(f"Example captions and detected labels are in {review_directory}.")
            raise
    return replace(output, review=_write_review(calibration, output, examples, output_options))


def adjust_input_plan(plan: Plan, options: CalibrationOptions, processor_args: Mapping[str, Any]) -> Plan:
    """Return `plan` with the recipe overrides and scale of `options`, and with `processor_args` merged in."""
    overrides = {name: getattr(options, name) for name in ("recipe", "alpha", "top_k", "layers")}
    allowed = CalibrationOptions(
        **overrides, scale=options.scale, seed=options.seed, captions=options.captions
    )
    if options != allowed:
        raise InputError(
            "plan=PLAN replaces calibration. Of its options, only scale=FACTOR, recipe=NAME, alpha=ALPHA, "
            "top_k=K, layers=RANGE, prompt=TEXT and max_new_tokens=COUNT apply."
        )
    plan = apply_recipe_overrides(plan, **overrides).with_scale(options.scale)
    merged_args = plan.processor_args | dict(processor_args)
    if merged_args == plan.processor_args:
        return plan
    return plan.without_effect().with_metadata(processor_args=merged_args)


@contextmanager
def _open_jobs(
    source: ModelSource,
    dataset: Dataset,
    input_plan: Plan | None,
    plan_options: PlanOptions,
    output_options: OutputOptions,
) -> Iterator[tuple[CalibrationJob, CheckpointJob]]:
    """Yield jobs that have passed every check that needs no loaded model.

    The staged directories are published if the block succeeds.
    """
    with _stage_outputs(output_options) as staged_directories:
        family = identify_family(source)
        from cast_export.checkpoints.native import open_native_source
        from cast_export.folding import require_foldable, select_route
        from cast_export.onnx.export import require_exportable

        route = select_route(family, output_options.route)
        if output_options.export_onnx:
            require_exportable(route.baked.model.config)
        log_route(source, route)
        calibration = CalibrationJob.prepare(family, dataset, plan_options, input_plan)
        with open_native_source(source) as native_source:
            require_foldable(native_source, route)
            fallback_route = None if output_options.route else _find_fallback_route(native_source, route)
            device = plan_options.runtime.device
            yield (
                calibration,
                CheckpointJob(
                    native_source, route, fallback_route, output_options, device, staged_directories
                ),
            )


def _find_fallback_route(source: ModelSource, route: Route) -> Route | None:
    """Return an exact route for `source`, if `route` is approximate and there is one."""
    from cast_export.folding import find_exact_route, require_foldable

    if route.is_exact or not (exact_route := find_exact_route(route.family)):
        return None
    try:
        require_foldable(source, exact_route)
    except InputError:
        return None
    return exact_route


@contextmanager
def _stage_outputs(options: OutputOptions) -> Iterator[dict[str, Path]]:
    """Yield the staged directory of each output, by record kind. Only the main process has any."""
    directories = {"checkpoint": options.directory}
    if options.export_onnx:
        directories["onnx"] = options.onnx_directory
    with ExitStack() as stack:
        yield {
            kind: stack.enter_context(
                stage_directory(directory, kind=kind, overwrite=options.overwrite, inputs=options.inputs)
            )
            for kind, directory in directories.items()
            if distributed.is_main_process()
        }


def _compute_plan(
    calibration: CalibrationJob, job: CheckpointJob, options: PlanOptions, output_directory: Path
) -> tuple[Plan, Sequence[CaptionExample]]:
    """Return the plan, checked as `job.route` applies it, and example captions of held-out images."""
    from cast_export.binding import drop_unbound_effect
    from cast_export.calibration.validation import collect_examples
    from cast_export.inference.model import load_model

    plan, examples = calibration.input_plan, []
    if plan is None or plan.gates is None or calibration.held_out:
        plan_args = plan.processor_args if plan else None
        model = load_model(job.source, options.runtime, job.route.family, plan_args=plan_args)
        plan = calibration.compute_plan(model, output_directory, gated=not job.route.is_exact)
        if calibration.held_out:
            examples = collect_examples(model, plan, calibration.held_out, calibration.options)
        del model
        gc.collect()  # verification loads the model again
    return drop_unbound_effect(plan, job.source.describe()), examples


def _write_review(
    calibration: CalibrationJob, output: Output, examples: Sequence[CaptionExample], options: OutputOptions
) -> Path | None:
    datasets = (calibration.train_set, calibration.held_out)
    labels = [row for dataset in datasets if dataset for row in list_detected_labels(dataset)]
    return write_review(output.folder, output.record, output.plan, examples, labels, options.inputs)
