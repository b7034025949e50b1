"""The calibration pipeline: make a plan from a dataset, with either recipe."""

import logging

import numpy as np

from cast_export.calibration.examples import prepare_examples, select_training_samples
from cast_export.calibration.grid_search import search_grid, select_best_result
from cast_export.calibration.held_out import make_adversarial_pope, split_dataset
from cast_export.calibration.loss import LossWeights
from cast_export.calibration.options import CalibrationOptions
from cast_export.calibration.regressions import is_overcautious
from cast_export.calibration.shifts import SEARCH_IMAGE_COUNT, compute_shift_costs, measure_shifts
from cast_export.calibration.train_set import record_train_set
from cast_export.calibration.training import fit_offsets
from cast_export.calibration.validation import bind_to_model, validate_plan
from cast_export.datasets import Dataset
from cast_export.inference.model import Model
from cast_export.plan import PAPER_ALPHA, PAPER_HEAD_FRACTION, Plan, make_layer_mask
from cast_export.schemas import DatasetInfo, PlanMetadata

logger = logging.getLogger(__name__)

_RETRY_SCALE = 0.7


def validate_and_rescale(
    model: Model,
    plan: Plan,
    train_set: Dataset,
    held_out: Dataset,
    options: CalibrationOptions,
    *,
    gated: bool,
) -> Plan:
    """Return `plan`, trained on `train_set`, with its effect on `held_out`. `gated` is as in `steer`.

    An overcautious fitted plan is scaled down once and checked again, unless `options.caution` is set.
    """

    def validate_on_held_out(plan: Plan) -> Plan:
        return validate_plan(model, plan, held_out, train_set.samples, options, gated=gated)

    first_plan = validate_on_held_out(plan)
    if not options.is_fitted or options.caution is not None or not is_overcautious(first_plan):
        return first_plan
    logger.info(f"The steered captions lose recall or length, or repeat. Checking scale={_RETRY_SCALE}.")
    second_plan = validate_on_held_out(first_plan.with_scale(_RETRY_SCALE))
    return first_plan if second_plan.regressions and not first_plan.regressions else second_plan


def make_plan(model: Model, dataset: Dataset, options: CalibrationOptions) -> Plan:
    """Return an unvalidated plan trained on `dataset`. Fitting and grid search need object labels."""
    seed = options.seed
    shift_set, tuning_set = split_dataset(dataset, seed) if options.grid else (dataset, dataset)
    if options.is_fitted:
        shift_set = select_training_samples(dataset, seed)
    queries = _select_queries(model, shift_set, options)
    plan = measure_shifts(model, shift_set.samples, queries, options.probe, seed)
    if options.is_fitted:
        plan = fit_plan(model, plan, dataset, options)
    elif options.grid:
        results = search_grid(
            model, plan, make_adversarial_pope(tuning_set, shift_set.samples, seed), options.layers
        )
        best = select_best_result(results)
        logger.info(f"The grid search selected α = {best.alpha} and K = {best.top_k}.")
        plan = plan.with_top_heads(best.alpha, best.top_k, options.layers)
        plan = plan.with_metadata(**PlanMetadata(grid=tuple(results)).to_dict())
    else:
        plan = plan.with_top_heads(
            options.alpha or PAPER_ALPHA, options.top_k or PAPER_HEAD_FRACTION, options.layers
        )
    plan = record_train_set(bind_to_model(plan.with_scale(options.scale), model), dataset)
    metadata = PlanMetadata(
        processor_args=model.processor_args,
        dtype=str(model.network.dtype).removeprefix("torch."),
        caption_queries=queries,
        probe=options.probe,
        seed=seed,
        dataset=DatasetInfo(
            name=dataset.name,
            sample_count=len(dataset.samples),
            fingerprint=dataset.fingerprint,
            label_source=dataset.label_source,
        ),
    )
    return plan.with_metadata(**metadata.to_dict())


def _select_queries(model: Model, dataset: Dataset, options: CalibrationOptions) -> tuple[str, ...]:
    pool = options.get_query_pool(model.family.caption_query)
    if len(pool) == 1 or options.query == "ensemble":
        return pool
    costs = compute_shift_costs(model, dataset.samples[:SEARCH_IMAGE_COUNT], pool, options.seed)
    best_query = min(pool, key=costs.__getitem__)
    logger.info(f"The query with the least shift cost is {best_query!r}.")
    return (best_query,)


def fit_plan(model: Model, plan: Plan, dataset: Dataset, options: CalibrationOptions) -> Plan:
    """Return `plan` with steering vectors fitted on `dataset`, within `options.layers`."""
    shape = plan.strengths.shape
    head_mask = make_layer_mask(options.layers or (0, shape[0] - 1), shape).astype(np.float32)
    loss_weights = LossWeights() if options.caution is None else LossWeights(caution=options.caution)
    examples = prepare_examples(model, dataset, options.seed, options.captions)
    vectors = fit_offsets(model, plan.measured_shifts, examples, head_mask, loss_weights)
    return plan.with_vectors(vectors, recipe="fitted", caution=loss_weights.caution, layers=options.layers)
