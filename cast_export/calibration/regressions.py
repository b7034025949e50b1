"""Detect the regressions that fail a plan's check, and suggest a remedy."""

from collections.abc import Iterator, Mapping

from cast_export.benchmarks.comparison import Comparison, Metric, parse_comparisons
from cast_export.plan import Plan

MAX_KL_DIVERGENCE = 0.25  # per token
# Few images give wide intervals, so a drop of this many points is a regression regardless of its interval.
MAX_ACCURACY_DROP = 5.0
MAX_REPETITION_INCREASE = 5.0  # points; a smaller increase is a change of style, even if significant
RETRY_RECALL_DROP = 1.5  # points, regardless of the interval; the plan is scaled down, but has no regression
MIN_LENGTH_RATIO = 2 / 3  # of the base model's word count, excluding repetitions
_GUARDED_METRICS = (
    ("pope", "accuracy", "Yes/no accuracy"),
    ("pope", "auc", "Yes/no AUC"),
    ("chair", "chair_s", "CHAIR_S"),
    ("chair", "chair_i", "CHAIR_I"),
    ("chair", "recall", "Caption recall"),
    ("controls", "accuracy", "Accuracy on other skills"),
    ("controls", "text", "Accuracy on text-only questions"),
)


def find_regressions(comparisons: Mapping[str, Comparison], kl_divergence: float) -> Iterator[str]:
    """Yield one sentence per regression.

    Args:
        comparisons: The "pope", "chair" and "controls" comparisons of the "base" and "steered" variants.
        kl_divergence: The mean per token on the control prompts. NaN is a regression.
    """
    for name, key, label in _GUARDED_METRICS:
        if metric := comparisons[name].metrics.get(key):
            base, steered = metric.values["base"], metric.values["steered"]
            has_dropped = key == "accuracy" and (base or 0) - (steered or 0) >= MAX_ACCURACY_DROP
            if has_dropped or metric.get_verdict("steered") == "worse":
                yield f"{label} is worse: {format_change(metric)}."
    if has_repetition_regression(comparisons["chair"]):
        repetition = comparisons["chair"].metrics["repetition"]
        yield f"Captions repeat themselves more: {format_change(repetition, '%')}."
    if has_length_regression(comparisons["chair"]):
        yield f"Captions are much shorter: {format_change(comparisons['chair'].metrics['length'])} words."
    if not kl_divergence <= MAX_KL_DIVERGENCE:
        yield (
            f"KL divergence from the base model on unrelated prompts is {kl_divergence:.2f} per token; "
            f"the limit is {MAX_KL_DIVERGENCE}."
        )


def format_change(metric: Metric, unit: str = "") -> str:
    """Return "base → steered" for `metric`, with `unit` after each value."""
    return f"{metric.format_value('base')}{unit} → {metric.format_value('steered')}{unit}"


def has_repetition_regression(captions: Comparison) -> bool:
    """Whether repetition rose by `MAX_REPETITION_INCREASE`, and either doubled or rose significantly."""
    repetition = captions.metrics.get("repetition")
    if not repetition:
        return False
    base, steered = (repetition.values[variant] or 0 for variant in ("base", "steered"))
    return steered - base >= MAX_REPETITION_INCREASE and (
        steered >= 2 * base or repetition.get_verdict("steered") == "worse"
    )


def has_length_regression(captions: Comparison) -> bool:
    """Whether `captions` became significantly shorter, to below `MIN_LENGTH_RATIO`.

    Recall cannot detect this: one line can name as many objects as a full description. Repeated words are
    excluded, so that ending a repetition loop is not a regression.
    """
    length, repetition = captions.metrics["length"], captions.metrics.get("repetition")
    base, steered = (
        (length.values[variant] or 0) * (100 - ((repetition and repetition.values[variant]) or 0))
        for variant in ("base", "steered")
    )
    difference = length.differences.get("steered")
    return steered < MIN_LENGTH_RATIO * base and difference is not None and (difference.high or 0) < 0


def read_comparisons(plan: Plan) -> dict[str, Comparison]:
    """Return the comparisons of `plan`'s validation by benchmark; none if it was not validated."""
    validation = plan.info.validation
    return parse_comparisons(validation.to_dict()) if validation else {}


def is_overcautious(plan: Plan) -> bool:
    """Whether the validated `plan`'s captions have lower recall, repeat or end early."""
    captions = read_comparisons(plan)["chair"]
    recall_drop = (captions.value("recall", "base") or 0) - (captions.value("recall", "steered") or 0)
    return (
        recall_drop > RETRY_RECALL_DROP
        or has_repetition_regression(captions)
        or has_length_regression(captions)
    )


def suggest_remedy(plan: Plan) -> str:
    """Return a sentence that names the options to change for `plan`, which has regressions."""
    info = plan.info
    if info.validation is None:
        return "Try a weaker steering, and measure it by running bake with plan=FILE."
    if info.recipe.name != "fitted":
        return "Try recipe=fitted, a smaller alpha=VALUE, or grid=True."
    captions = read_comparisons(plan)["chair"]
    worse_metrics = {
        key for key, metric in captions.metrics.items() if metric.get_verdict("steered") == "worse"
    }
    omits_more = bool(worse_metrics & {"recall", "repetition"}) or has_length_regression(captions)
    hallucinates_more = bool(worse_metrics & {"chair_s", "chair_i"})
    direction = "lower" if omits_more else "higher"
    caution_clause = "" if omits_more == hallucinates_more else f", or a {direction} caution=VALUE"
    return f"Try more images, like those that the model will see (data=PATH){caution_clause}."
