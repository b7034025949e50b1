"""Calibrate a plan for a model, and measure it on held-out images."""

import logging
import math
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from cast_export.architectures import Family, identify_family
from cast_export.architectures.config import require_unbaked
from cast_export.architectures.source import resolve_model_source
from cast_export.calibration.held_out import make_adversarial_pope, select_validation_set, split_dataset
from cast_export.calibration.options import CalibrationOptions
from cast_export.datasets import Dataset, read_dataset
from cast_export.datasets.detector import label_objects
from cast_export.options import CheckOptions, DataOptions, RuntimeOptions, SourceOptions
from cast_export.pipelines.acceptance import require_acceptable
from cast_export.pipelines.recovery import save_plan_on_failure
from cast_export.plan import Plan, is_plan_file
from cast_export.staging import stage_file
from cast_export.utils import distributed

if TYPE_CHECKING:
    from cast_export.inference.model import Model

logger = logging.getLogger(__name__)

_MIN_ESTIMATED_IMAGE_COUNT = 20  # on fewer, the timing itself would be a large share of the run


@dataclass(frozen=True)
class PlanOptions:
    """All options that determine a plan and its check."""

    source: SourceOptions
    runtime: RuntimeOptions
    data: DataOptions
    calibration: CalibrationOptions
    check: CheckOptions

    def read_dataset(self) -> Dataset:
        data, seed = self.data, self.calibration.seed
        return read_dataset(data.location, data.image_directory, data.sample_count, seed, data.synonyms_path)


@dataclass(frozen=True)
class CalibrationJob:
    """The dataset, split and labeled, so that errors in it are raised before a model loads."""

    options: CalibrationOptions
    train_set: Dataset
    held_out: Dataset | None  # None if the check is disabled
    input_plan: Plan | None

    @classmethod
    def prepare(
        cls, family: Family, dataset: Dataset, options: PlanOptions, input_plan: Plan | None = None
    ) -> Self:
        """Split and label `dataset`. With an `input_plan`, the job only checks that plan."""
        calibration, device = options.calibration, options.runtime.device
        family.require_loadable()
        calibration.require_shape(len(family.projections), family.head_count)
        if input_plan:
            input_plan.require_shape(len(family.projections), family.head_count, family.head_dim)
        train_set, held_out = dataset, None
        if options.check.is_enabled and input_plan:
            held_out = select_validation_set(input_plan, dataset)
        elif options.check.is_enabled:
            train_set, held_out = split_dataset(dataset, calibration.seed)
        if not input_plan and (calibration.is_fitted or calibration.grid):
            train_set = label_objects(train_set, device)
        if held_out:
            held_out = label_objects(held_out, device)
            make_adversarial_pope(held_out, train_set.samples, calibration.seed)  # raises if it is empty
        return cls(calibration, train_set, held_out, input_plan)

    def compute_plan(self, model: Model, output_path: str | Path | None, *, gated: bool) -> Plan:
        """Return the plan for `model` with gates, and with its measured effect if there is a held-out set.

        Args:
            model: The base model.
            output_path: A calibrated plan is saved beside this path if a later step fails.
            gated: Whether to measure the steering with gated hooks, as the weight route applies it.
        """
        from cast_export.binding import drop_unbound_effect
        from cast_export.calibration.examples import select_training_samples
        from cast_export.calibration.gates import fit_gates
        from cast_export.calibration.pipeline import make_plan, validate_and_rescale
        from cast_export.calibration.validation import bind_to_model, transfer_to_model, validate_plan

        samples, seed, held_out = self.train_set.samples, self.options.seed, self.held_out
        # A split image costs over ten times as much as a whole one. The check uses the model's own settings.
        train_model = model.without_default_splitting() if self.options.is_fitted else model
        self._log_duration(train_model, model)
        if plan := self.input_plan:
            plan = transfer_to_model(plan, model) if held_out else plan
            if plan.gates is None:  # they hold for these weights only, so the plan is bound to them
                plan = drop_unbound_effect(plan, model.source.describe())
                plan = bind_to_model(fit_gates(train_model, plan, samples, seed), model)
            if held_out is None:
                return plan
            return validate_plan(model, plan, held_out, samples, self.options, gated=gated)
        plan = make_plan(train_model, self.train_set, self.options)
        if self.options.is_fitted:  # these images are encoded already
            samples = select_training_samples(self.train_set, seed).samples
        with save_plan_on_failure(plan, output_path):
            plan = fit_gates(train_model, plan, samples, seed)
            if held_out is None:
                return plan
            return validate_and_rescale(model, plan, self.train_set, held_out, self.options, gated=gated)

    def _log_duration(self, train_model: Model, model: Model) -> None:
        from cast_export.calibration import duration

        train_image_count = 0 if self.input_plan else self.train_set.image_count
        held_out_image_count = self.held_out.image_count if self.held_out else 0
        if train_image_count + held_out_image_count < _MIN_ESTIMATED_IMAGE_COUNT:
            return
        timings = duration.measure_timings(train_model, self.train_set.samples[0].image)
        seconds = duration.estimate_calibration_seconds(timings, self.options, train_image_count)
        if self.held_out:
            if train_model is not model:
                timings = duration.measure_timings(model, self.held_out.samples[0].image)
            seconds += duration.estimate_check_seconds(timings, self.options, held_out_image_count)
        minutes = math.ceil(seconds / distributed.get_world_size() / 60)
        logger.info(
            f"Estimated time: {minutes:,} min, less any cached work. An image takes "
            f"{timings.encoding:.2g} s to encode; processor_args=OPTIONS can lower the resolution."
        )


def calibrate_model(
    model: str | Path | Model, options: PlanOptions, plan_path: str | Path | None, *, overwrite: bool
) -> Plan:
    """Return a plan for `model`. It is saved to `plan_path`, if there is one, even if it is rejected."""
    dataset = options.read_dataset()
    staging = (
        nullcontext()
        if plan_path is None
        else stage_file(plan_path, overwrite=overwrite, is_replaceable=is_plan_file)
    )
    with ExitStack() as stack:
        staged_path = stack.enter_context(distributed.enter_on_main_process(staging))
        plan = _compute_plan(model, dataset, options, plan_path)
        with save_plan_on_failure(plan, plan_path):
            if staged_path:
                plan.write(staged_path)
            stack.close()  # publishes the file
    require_acceptable(plan, plan_path, require_gain=options.check.require_gain)
    return plan


def _compute_plan(
    model: str | Path | Model, dataset: Dataset, options: PlanOptions, plan_path: str | Path | None
) -> Plan:
    """Return a plan that is checked as the family's default route applies it."""
    source = resolve_model_source(model, options.source) if isinstance(model, str | Path) else model.source
    require_unbaked(source)
    family = identify_family(source) if isinstance(model, str | Path) else model.family
    job = CalibrationJob.prepare(family, dataset, options)
    from cast_export.folding import select_route
    from cast_export.inference.model import load_model

    is_gated = not select_route(family).is_exact
    if isinstance(model, str | Path):
        model = load_model(source, options.runtime, family)
    return job.compute_plan(model, plan_path, gated=is_gated)
