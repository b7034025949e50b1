"""Reduce a plan's check to one verdict: better, inconclusive or worse."""

import math
from dataclasses import dataclass
from typing import Literal

from cast_export.benchmarks.comparison import MIN_INTERVAL_CLUSTERS, Metric, format_count
from cast_export.calibration.regressions import (
    MAX_REPETITION_INCREASE,
    format_change,
    is_overcautious,
    read_comparisons,
)
from cast_export.plan import Plan

_GAIN_METRICS = (("pope", "accuracy", "Yes/no accuracy"), ("chair", "chair_s", "CHAIR_S"))
_MIN_RESOLVED_POINTS = 2.0  # a smaller change is not worth the images that would resolve it
# With two analyses, Pocock's boundary is 2.18 standard errors. A 95% interval's is 1.96.
_INTERIM_BOUNDARY = 2.18 / 1.96
# The change in points, in the worse direction, above which a check needs all of its images.
_INTERIM_TOLERANCES = (
    ("pope", "accuracy", 0),
    ("pope", "auc", 0),
    ("chair", "chair_s", 0),
    ("chair", "chair_i", 0),
    ("chair", "repetition", MAX_REPETITION_INCREASE / 2),
)


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["better", "inconclusive", "worse"]
    reason: str
    additional_image_count: int | None = None  # held-out images that would settle an inconclusive check

    def __str__(self) -> str:
        return f"Verdict: {self.outcome}. {self.reason}"

    def as_dict(self) -> dict[str, object]:
        return {"verdict": self.outcome, "additional_images": self.additional_image_count}


def compute_verdict(plan: Plan) -> Verdict:
    """Better needs no regression, and a significant gain on enough images that are known to be held out."""
    info = plan.info
    validation = info.validation
    if plan.regressions:
        scope = "" if validation else "This steering, or a weaker form of it, failed its check. "
        return Verdict("worse", scope + " ".join(plan.regressions))
    comparisons = read_comparisons(plan)
    if validation is None or not comparisons:
        history = " A stronger form of it failed its check." if info.failed_checks else ""
        return Verdict(
            "inconclusive",
            f"The effect of this steering was not measured on this model.{history} Steering can make a model "
            "worse, so compare it with its base model before you use it: cast-export eval does that.",
        )
    if validation.may_overlap_train_set:
        return Verdict(
            "inconclusive",
            "No regression was found, but the plan does not list its training images, so the check may have "
            "used some. Check the plan file that calibration wrote, or run cast-export eval on new images.",
        )
    metrics = {
        label: metric
        for name, key, label in _GAIN_METRICS
        if name in comparisons and (metric := comparisons[name].metrics.get(key))
    }
    image_count = validation.image_count
    user_image_count = image_count - validation.builtin_image_count
    gains = [
        f"{label}: {format_change(metric)}."
        for label, metric in metrics.items()
        if metric.get_verdict("steered") == "better"
    ]
    if gains and user_image_count >= MIN_INTERVAL_CLUSTERS:
        return Verdict("better", f"{' '.join(gains)} No regression was found.")
    estimates = [
        count for metric in metrics.values() if (count := _estimate_image_count(metric, image_count))
    ]
    required_count = max(min(estimates, default=2 * image_count), MIN_INTERVAL_CLUSTERS)
    additional_count = max(10 * math.ceil((required_count - user_image_count) / 10), 10)
    return Verdict(
        "inconclusive",
        f"{format_count(user_image_count, 'held-out image')} showed neither a gain nor a regression. "
        f"About {additional_count:,} more would settle it; cast-export eval takes any number.",
        additional_count,
    )


def is_settled(plan: Plan) -> bool:
    """Whether an interim check of `plan` may be the last: it shows a clear gain, and no adverse change."""
    if compute_verdict(plan).outcome != "better" or is_overcautious(plan):
        return False
    comparisons = read_comparisons(plan)

    def compute_gain(name: str, key: str) -> tuple[float, float]:
        """Return the change in the better direction, and its interval's half-width."""
        metric = comparisons[name].metrics.get(key)
        if metric is None or "steered" not in metric.differences:
            return 0, math.inf
        estimate, low, high = metric.differences["steered"]
        half_width = math.inf if low is None or high is None else (high - low) / 2
        return (estimate if metric.better == "higher" else -estimate), half_width

    gains = [compute_gain(name, key) for name, key, _ in _GAIN_METRICS]
    return any(gain > _INTERIM_BOUNDARY * half_width for gain, half_width in gains) and all(
        compute_gain(name, key)[0] >= -tolerance for name, key, tolerance in _INTERIM_TOLERANCES
    )


def _estimate_image_count(metric: Metric, image_count: int) -> float | None:
    """Return the image count at which the interval's half-width, ∝ 1/√count, equals the observed change."""
    difference = metric.differences.get("steered")
    if difference is None or difference.low is None or difference.high is None:
        return None
    half_width = (difference.high - difference.low) / 2
    return image_count * (half_width / max(abs(difference.estimate), _MIN_RESOLVED_POINTS)) ** 2
