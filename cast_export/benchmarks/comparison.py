"""Schemas of a benchmark result: each model variant's metrics, and their differences from the first's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PlainSerializer

from cast_export.schemas import StoredModel
from cast_export.utils.text import escape_markdown, format_table

MetricDirection = Literal["higher", "lower"] | None  # which values are better; None for neither
MIN_INTERVAL_CLUSTERS = 20  # a percentile bootstrap over fewer clusters is too narrow
FEW_CLUSTERS_NOTE = f"A change measured on fewer than {MIN_INTERVAL_CLUSTERS} images has no interval."
_ZERO_WIDTH_NOTE = "An interval of zero width is not shown."
_ARROWS = {"higher": " ↑", "lower": " ↓", None: ""}


class Difference(NamedTuple):
    """A variant's value minus the first variant's. `low` and `high` bound its paired 95% interval.

    Both bounds are None with fewer than `MIN_INTERVAL_CLUSTERS` clusters. It is stored as a JSON object.
    """

    estimate: float
    low: float | None
    high: float | None


class Metric(StoredModel):
    """One metric. `values` and `differences` are keyed by variant name; an undefined value is None."""

    label: str
    better: MetricDirection
    decimals: int
    values: dict[str, float | None]
    differences: dict[str, Annotated[Difference, PlainSerializer(lambda difference: difference._asdict())]]

    @property
    def heading(self) -> str:
        return self.label + _ARROWS[self.better]

    def format_value(self, variant: str) -> str:
        """Return the value of `variant`, rounded to `decimals`."""
        if all(value is None for value in self.values.values()):
            return "not measurable"
        value = self.values.get(variant)
        return "–" if value is None else f"{value:.{self.decimals}f}"

    def format_difference(self, variant: str) -> str:
        """Return "estimate (low to high)" for `variant`, or "" if it has no difference."""
        if variant not in self.differences:
            return ""
        estimate = f"{self.differences[variant].estimate:+z.{self.decimals}f}"
        interval = self.format_interval(variant)
        return f"{estimate} ({interval})" if interval else estimate

    def format_interval(self, variant: str) -> str | None:
        """Return "low to high", or None if there is no interval or its bounds round to the same value."""
        _, low, high = self.differences[variant]
        if low is None or high is None:
            return None
        low_text, high_text = (f"{bound:+z.{self.decimals}f}" for bound in (low, high))
        return None if low_text == high_text else f"{low_text} to {high_text}"

    def get_verdict(self, variant: str) -> Literal["better", "worse"] | None:
        """Return how `variant` compares with the first, or None unless its interval excludes zero."""
        difference = self.differences.get(variant)
        if difference is None or difference.low is None or difference.high is None:
            return None
        if self.better is None or difference.low <= 0 <= difference.high:
            return None
        return "better" if (difference.low > 0) == (self.better == "higher") else "worse"

    def drop_intervals(self) -> Self:
        """Return a copy whose differences have no bounds."""
        differences = {name: Difference(value, None, None) for name, (value, *_) in self.differences.items()}
        return self.model_copy(update={"differences": differences})


class Comparison(StoredModel):
    """The result of one benchmark, stored as results.json and in a plan's `metadata["effect"]`."""

    benchmark: str
    arms: tuple[str, ...]  # variant names; the first is the baseline
    image_count: int = Field(alias="images")
    question_count: int = Field(alias="questions")
    metrics: dict[str, Metric]
    notes: tuple[str, ...]

    @classmethod
    def from_dict(cls, fields: object, description: str = "The stored benchmark result") -> Self:
        """Validate `fields`, the output of `as_dict()`. An `InputError` names `description`."""
        comparison = super().from_dict(fields, description)
        # Results stored without the minimum cluster count have intervals from few images, and no note.
        if (
            0 < comparison.image_count < MIN_INTERVAL_CLUSTERS
            and FEW_CLUSTERS_NOTE not in comparison.notes
            and any(metric.differences for metric in comparison.metrics.values())
        ):
            metrics = {key: metric.drop_intervals() for key, metric in comparison.metrics.items()}
            notes = (*comparison.notes, FEW_CLUSTERS_NOTE)
            return comparison.model_copy(update={"metrics": metrics, "notes": notes})
        return comparison

    def with_metrics(self, metrics: Mapping[str, Metric]) -> Self:
        """Return a copy with `metrics` appended. A variant that a metric omits gets the value None."""
        completed = {
            key: metric.model_copy(update={"values": dict.fromkeys(self.arms) | metric.values})
            for key, metric in metrics.items()
        }
        return self.model_copy(update={"metrics": self.metrics | completed})

    def value(self, metric: str, arm: str) -> float | None:
        """Return the value of the metric keyed `metric` for the variant named `arm`; None if undefined."""
        return self.metrics[metric].values[arm]

    def difference(self, metric: str, arm: str) -> Difference | None:
        """Return `arm` minus the first variant on `metric`; None for a count or an undefined value."""
        return self.metrics[metric].differences.get(arm)

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON object of results.json."""
        return self.to_dict()

    def summary(self) -> str:
        """Return the prompt and image counts, followed by the notes."""
        image_text = f" on {format_count(self.image_count, 'image')}" if self.image_count else ""
        has_zero_width = any(
            difference.low is not None and metric.format_interval(variant) is None
            for metric in self.metrics.values()
            for variant, difference in metric.differences.items()
        )
        notes = (*self.notes, _ZERO_WIDTH_NOTE) if has_zero_width else self.notes
        return " ".join((f"{format_count(self.question_count, 'prompt')}{image_text}.", *notes))

    def table(self) -> str:
        """Return Markdown tables, each with the first variant and at most two others to fit a terminal."""
        baseline, *candidates = self.arms
        tables = []
        for start in range(0, max(len(candidates), 1), 2):
            header = [escape_markdown(self.benchmark), escape_markdown(baseline)]
            rows = [
                [escape_markdown(metric.heading), metric.format_value(baseline)]
                for metric in self.metrics.values()
            ]
            for variant in candidates[start : start + 2]:
                header += [escape_markdown(variant), "Change (95% interval)"]
                for row, metric in zip(rows, self.metrics.values(), strict=True):
                    row += [metric.format_value(variant), metric.format_difference(variant)]
            tables.append(format_table([header, *rows]))
        return "\n\n".join((*tables, escape_markdown(self.summary())))


def parse_comparisons(effect: Mapping[str, Any]) -> dict[str, Comparison]:
    """Return the comparisons in `effect`, a plan's `metadata["effect"]`, by benchmark."""
    stored = effect.get("comparisons", {})
    return {name: Comparison.from_dict(fields) for name, fields in stored.items() if fields}


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, such as "1 image" or "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
