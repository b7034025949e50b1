"""Compare a plan with its base model on held-out images."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import kl_div

from cast_export.benchmarks import Benchmark, Chair, Controls, compare_completions
from cast_export.benchmarks.tasks.controls import SYNTHETIC_IMAGE_COUNT
from cast_export.calibration.held_out import (
    make_adversarial_pope,
    select_builtin_padding,
    shuffle_images,
    take_images,
)
from cast_export.calibration.options import CalibrationOptions
from cast_export.calibration.regressions import MAX_KL_DIVERGENCE, find_regressions
from cast_export.calibration.train_set import is_train_set_known
from cast_export.calibration.verdict import is_settled
from cast_export.checkpoints.fingerprint import fingerprint_network
from cast_export.datasets import Dataset, Sample, add_builtin_samples
from cast_export.dialogue import Request
from cast_export.errors import InputError
from cast_export.evaluation.runner import Completions, generate_cached, make_request_key, open_result_cache
from cast_export.hooks import compute_projection_signature, steer
from cast_export.inference.generator import TorchGenerator
from cast_export.inference.model import Model
from cast_export.plan import Plan
from cast_export.schemas import DivergenceResult, ValidationResult
from cast_export.utils import distributed
from cast_export.utils.progress import track_progress

logger = logging.getLogger(__name__)

INTERIM_IMAGE_COUNT = 50


def bind_to_model(plan: Plan, model: Model) -> Plan:
    """Return `plan` with the identity of `model`'s weights, in place of any other."""
    return plan.with_metadata(
        base=model.source.describe(),
        weight_signature=compute_projection_signature(model.projections),
        weight_fingerprint=fingerprint_network(model.network).to_dict(),
    )


def transfer_to_model(plan: Plan, model: Model) -> Plan:
    """Return `plan` bound to `model`, with no measured effect. Gates of other weights are dropped."""
    try:
        with steer(model, plan):
            gates = plan.gates
    except InputError:
        gates = None
    return bind_to_model(replace(plan.without_effect(), gates=gates), model)


def validate_plan(
    model: Model,
    plan: Plan,
    held_out: Dataset,
    other_samples: Sequence[Sample],
    options: CalibrationOptions,
    *,
    gated: bool,
) -> Plan:
    """Return `plan` with its effect on `model`, and bound to that model's weights.

    The check ends after `INTERIM_IMAGE_COUNT` images if they settle it.

    Args:
        model: The base model.
        plan: The steering to measure.
        held_out: Labeled images. Built-in ones are added if there are too few for every guard to run.
        other_samples: Their labels count too in the selection of absent objects.
        options: The captions to check, and the seed of the questions and the built-in images.
        gated: Whether to measure with gated hooks, as the weight route applies the plan.
    """
    plan = bind_to_model(plan.without_effect(), model)
    held_out = shuffle_images(held_out, options.seed)
    if held_out.image_count >= 1.5 * INTERIM_IMAGE_COUNT:
        interim_set = take_images(held_out, INTERIM_IMAGE_COUNT)
        interim_plan = _measure_effect(model, plan, interim_set, other_samples, options, gated)
        if is_settled(interim_plan):
            logger.info(f"The first {INTERIM_IMAGE_COUNT} held-out images settle the check.")
            return interim_plan
    return _measure_effect(model, plan, held_out, other_samples, options, gated)


def _measure_effect(
    model: Model,
    plan: Plan,
    held_out: Dataset,
    other_samples: Sequence[Sample],
    options: CalibrationOptions,
    gated: bool,
) -> Plan:
    seed = options.seed
    if padding := select_builtin_padding(plan, held_out, seed):
        logger.info(
            f"Too few images are held out for an interval, so {len(padding)} built-in ones are added."
        )
    validation_set = add_builtin_samples(held_out, padding) if padding else held_out
    controls = Controls(min(validation_set.image_count, SYNTHETIC_IMAGE_COUNT), seed)
    chair = _make_chair(model, validation_set, options)
    benchmarks: dict[str, Benchmark] = {
        "pope": make_adversarial_pope(validation_set, other_samples, seed),
        "chair": chair,
        "controls": controls,
    }
    completions = {
        name: _generate_variants(model, plan, benchmark, gated) for name, benchmark in benchmarks.items()
    }
    comparisons = {
        name: compare_completions(benchmark, completions[name]) for name, benchmark in benchmarks.items()
    }
    kl_divergence = measure_kl_divergence(
        model, plan, controls.make_requests(), completions["controls"]["base"], gated
    )
    result = ValidationResult(
        plan_key=plan.key,
        gates_key=plan.gates_key if gated else None,
        dataset_name=held_out.name,
        image_count=validation_set.image_count,
        builtin_image_count=len(padding),
        may_overlap_train_set=not is_train_set_known(plan),
        caption_prompts=tuple(dict.fromkeys(item.prompt for item in chair.items)),
        max_new_tokens=chair.decoding.max_new_tokens,
        comparisons={name: comparison.as_dict() for name, comparison in comparisons.items()},
        divergence=DivergenceResult(kl_divergence=kl_divergence, limit=MAX_KL_DIVERGENCE),
        regressions=tuple(find_regressions(comparisons, kl_divergence)),
    )
    return plan.with_effect(result.to_dict())


def _make_chair(model: Model, dataset: Dataset, options: CalibrationOptions) -> Chair:
    chair = Chair.from_dataset(dataset, options.captions.get_prompts(model.family.caption_query))
    # By default captions run to their full length: steering can name objects sooner, yet fewer in all.
    chair.decoding = options.captions.get_decoding(chair.decoding)
    return chair


def collect_examples(
    model: Model, plan: Plan, held_out: Dataset, options: CalibrationOptions
) -> list[dict[str, Any]]:
    """Return base and steered captions of a few held-out images. `validate_plan` has cached them."""
    validation = plan.info.validation
    assert validation is not None
    checked_set = take_images(shuffle_images(held_out, options.seed), validation.image_count)
    chair = _make_chair(model, checked_set, options)
    sources = {sample.image.key: sample.image for sample in checked_set.samples}
    examples = chair.select_examples(_generate_variants(model, plan, chair, bool(validation.gates_key)))
    return [example | {"source": sources[example["image"]]} for example in examples]


def _generate_variants(model: Model, plan: Plan, benchmark: Benchmark, gated: bool) -> dict[str, Completions]:
    return {
        variant: generate_cached(
            TorchGenerator(f"Checking {benchmark.name}, {variant}", model, variant_plan, gated=gated),
            benchmark.make_requests(),
            benchmark.decoding,
        )
        for variant, variant_plan in (("base", None), ("steered", plan))
    }


@torch.no_grad()
def measure_kl_divergence(
    model: Model, plan: Plan, requests: Sequence[Request], completions: Completions, gated: bool
) -> float:
    """Return the mean KL(base || steered) per token, with teacher forcing.

    Args:
        model: The base model.
        plan: The steering to measure.
        requests: The prompts.
        completions: The base model's completions, one list per request.
        gated: Whether to use gated hooks.
    """
    generator = TorchGenerator("", model, plan, gated=gated)
    cache = open_result_cache(generator, "kl-divergence")  # the interim and the full check share the prompts
    divergences = []
    for request, request_completions in track_progress(
        distributed.shard_items(list(zip(requests, completions, strict=True))), "Checking KL divergence"
    ):
        token_lists = [completion.tokens for completion in request_completions]
        key = [make_request_key(request), token_lists]
        if (token_divergences := cache.get(key)) is None:
            base = model.compute_completion_logits(request.image, request.prompts, token_lists)
            with generator.apply_steering():
                steered = model.compute_completion_logits(request.image, request.prompts, token_lists)
            terms = kl_div(steered.log_softmax(-1), base.log_softmax(-1), reduction="none", log_target=True)
            token_divergences = cache.put(key, terms.sum(-1).tolist())
        divergences.append(torch.tensor(token_divergences))
    return float(torch.cat(distributed.gather_shards(divergences)).mean())
