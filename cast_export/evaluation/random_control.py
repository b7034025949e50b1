"""The random control: a random direction on a plan's heads, at that plan's KL divergence from the base."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cast_export.benchmarks import Benchmark
from cast_export.dialogue import Request
from cast_export.errors import InputError
from cast_export.evaluation.intervention import Intervention
from cast_export.evaluation.runner import Completions, generate_cached
from cast_export.hooks import steer
from cast_export.inference.generator import TorchGenerator
from cast_export.inference.model import Model
from cast_export.plan import Plan
from cast_export.utils import distributed
from cast_export.utils.cache import Cache

REQUEST_COUNT = 8
MAX_TOKEN_COUNT = 128  # of each completion
_TOLERANCE, _MAX_ERROR = 0.02, 0.2  # of log(KL / target): where the search stops, and what it must reach
_MAX_STEP_COUNT = 12
_MAX_LOG_STEP = math.log(8)


def create_random_intervention(plan: Plan, name: str, benchmark: Benchmark, model: Model) -> Intervention:
    """Return the control for `plan`, the steering of the variant `name`.

    The KL divergences are teacher-forced on the completions of `model` for a few requests of `benchmark`.
    """
    all_requests = benchmark.make_requests()
    requests = all_requests[:: max(len(all_requests) // REQUEST_COUNT, 1)][:REQUEST_COUNT]
    completions = generate_cached(TorchGenerator("KL references", model), requests, benchmark.decoding)
    direction = sample_direction(plan, benchmark.decoding.seed)
    cache = Cache("random-controls", [model.key, plan.key, direction.key, MAX_TOKEN_COUNT])
    key = [
        (request.seed_keys, [completion.tokens for completion in group])
        for request, group in zip(requests, completions, strict=True)
    ]
    if (match := cache.get(key)) is None:
        compute_kl = _create_kl_function(model, requests, completions)
        target_kl = compute_kl(plan)
        if not target_kl > 0:
            raise InputError(
                f"compare=random has no KL divergence to match: that of {name} is {target_kl:g}. "
                "Give a plan that changes the model's outputs."
            )
        scale, kl = find_scale(lambda scale: compute_kl(_scale_plan(direction, scale)), target_kl)
        match = cache.put(key, [scale, kl, target_kl])
    scale, kl, target_kl = distributed.all_gather(match)[0]  # every process must use the same scale
    note = (
        f"Random control for {name}: KL {kl:.3g} per token against {target_kl:.3g}, "
        f"at {scale:.3g} times the norm."
    )
    return Intervention(_scale_plan(direction, scale), note=note)


def sample_direction(plan: Plan, seed: int) -> Plan:
    """Return a plan in which each head's offset has a uniformly random direction, and its norm in `plan`."""
    shifts = np.random.default_rng(seed).standard_normal(plan.shifts.shape, dtype=np.float32)
    norms = np.linalg.norm(plan.offsets.reshape(shifts.shape), axis=-1)
    return Plan(shifts, norms / np.linalg.norm(shifts, axis=-1))


def find_scale(compute_kl: Callable[[float], float], target_kl: float) -> tuple[float, float]:
    """Return the scale at which the increasing function `compute_kl` is near `target_kl`, and its value.

    This is the secant method on the logarithms of both, with bisection if a step leaves the bracket.
    """
    low, high = -math.inf, math.inf
    log_scale, slope = 0.0, 2.0  # KL is quadratic in a small offset
    errors: dict[float, float] = {}
    for _ in range(_MAX_STEP_COUNT):
        error = math.log(max(compute_kl(math.exp(log_scale)) / target_kl, 1e-12))
        if errors:
            previous_scale, previous_error = next(reversed(errors.items()))
            slope = max((error - previous_error) / (log_scale - previous_scale), 0.1)
        errors[log_scale] = error
        if abs(error) <= _TOLERANCE:
            break
        low, high = (log_scale, high) if error < 0 else (low, log_scale)
        log_scale -= min(max(error / slope, -_MAX_LOG_STEP), _MAX_LOG_STEP)
        if not low < log_scale < high:
            log_scale = (low + high) / 2
    log_scale, error = min(errors.items(), key=lambda entry: abs(entry[1]))
    kl = target_kl * math.exp(error)
    if not abs(error) <= _MAX_ERROR:
        raise InputError(
            f"compare=random found no scale with the plan's KL divergence of {target_kl:.3g}: the nearest "
            f"has {kl:.3g}. Try another seed=N, or dtype=float32."
        )
    return math.exp(log_scale), kl


def _scale_plan(plan: Plan, scale: float) -> Plan:
    return Plan(plan.shifts, plan.strengths * np.float32(scale))


def _create_kl_function(
    model: Model, requests: Sequence[Request], completions: Completions
) -> Callable[[Plan], float]:
    """Return a function that gives KL(base || steered) for a plan, per token of `completions`."""

    @torch.no_grad()
    def iterate_log_probs() -> Iterator[Tensor]:
        for request, group in zip(requests, completions, strict=True):
            token_lists = [completion.tokens[:MAX_TOKEN_COUNT] for completion in group]
            yield model.compute_completion_logits(request.image, request.prompts, token_lists).log_softmax(-1)

    references = [log_probs.cpu() for log_probs in iterate_log_probs()]

    def compute_kl(plan: Plan) -> float:
        with steer(model, plan):
            total = sum(
                torch.nn.functional.kl_div(
                    log_probs.cpu(), reference, log_target=True, reduction="sum"
                ).item()
                for log_probs, reference in zip(iterate_log_probs(), references, strict=True)
            )
        return total / sum(map(len, references))

    return compute_kl
