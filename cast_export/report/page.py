"""cast/report.html: a self-contained page, with no scripts or external resources."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from cast_export.benchmarks import Comparison
from cast_export.dialogue import ImageSource
from cast_export.plan import Plan
from cast_export.record import Record
from cast_export.report.context import ReportContext

REPORT_FILE = Path("cast/report.html")
_THUMBNAIL_SIZE = 480


type CaptionExample = Mapping[
    str, Any
]  # an entry of `Chair.select_examples`, with its image source as "source"


def write_report(
    directory: Path, record: Record, plan: Plan, examples: Sequence[CaptionExample] = ()
) -> None:
    (directory / REPORT_FILE).parent.mkdir(exist_ok=True)
    (directory / REPORT_FILE).write_text(render_report(record, plan, examples), encoding="utf-8")


def render_report(record: Record, plan: Plan, examples: Sequence[CaptionExample] = ()) -> str:
    """Return the page's HTML. It embeds the images, captions and labels of `examples`, and no others."""
    context = ReportContext(record, plan)
    rendered_examples = [
        {
            "name": example["name"],
            "labels": example["labels"],
            "image_url": _encode_data_url(example["source"]),
            "captions": {
                variant: list(_split_caption(example[variant]["text"], example[variant]["wrong"]))
                for variant in ("base", "steered")
            },
        }
        for example in examples
    ]
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        context=context,
        examples=rendered_examples,
        heatmaps=list(_make_heatmaps(plan)),
        make_metric_rows=_make_metric_rows,
    )


def _split_caption(text: str, hallucinated_spans: Sequence[Sequence[int]]) -> Iterator[tuple[str, bool]]:
    """Yield the segments of `text` in order, each with whether it names a hallucinated object."""
    position = 0
    for start, end in hallucinated_spans:
        yield text[position:start], False
        yield text[start:end], True
        position = end
    yield text[position:], False


def _make_heatmaps(plan: Plan) -> Iterator[dict[str, Any]]:
    """Yield heatmaps whose `values` and `intensities` (-1 to 1) have shape [layer_count, head_count]."""
    max_strength = float(np.abs(plan.strengths).max()) or 1.0
    legend = [(1, f"+{max_strength:.2g}"), (0, "not steered")]
    if plan.strengths.min() < 0:
        legend.append((-1, f"−{max_strength:.2g}"))
    yield {
        "title": "Strength of each head's steering, relative to its shift",
        "values": plan.strengths.tolist(),
        "intensities": (plan.strengths / max_strength).tolist(),
        "legend": legend,
    }
    if plan.probe_accuracy is not None:
        low, high = float(plan.probe_accuracy.min()), float(plan.probe_accuracy.max())
        yield {
            "title": "Probe accuracy: caption or question?",
            "values": plan.probe_accuracy.tolist(),
            "intensities": ((plan.probe_accuracy - low) / (high - low or 1)).tolist(),
            "legend": [(1, f"{high:.0%} accurate"), (0, f"{low:.0%}")],
        }


def _make_metric_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """Yield a table row for each metric. `bar` has the interval's x coordinates, in percent of its cell."""
    base_name, steered_name = comparison.arms[0], comparison.arms[-1]
    scale = 50 / _compute_axis_limit(comparison)
    for metric in comparison.metrics.values():
        difference = metric.differences.get(steered_name)
        estimate, _, interval = metric.format_difference(steered_name).partition(" ")
        bar = None
        if metric.better and difference and difference.low is not None and difference.high is not None:
            points = {"estimate": difference.estimate, "low": difference.low, "high": difference.high}
            bar = {name: f"{50 + scale * value:.1f}" for name, value in points.items()}
        yield {
            "heading": metric.heading,
            "base": metric.format_value(base_name),
            "steered": metric.format_value(steered_name),
            "verdict": metric.get_verdict(steered_name) or "",
            "estimate": estimate,
            "interval": interval,
            "bar": bar,
        }


def _compute_axis_limit(comparison: Comparison) -> float:
    """Return the half-width of the axis that all interval bars of one table use."""
    intervals = [
        difference
        for metric in comparison.metrics.values()
        if metric.better
        for difference in metric.differences.values()
    ]
    return max([1.0, *(abs(bound) for interval in intervals for bound in interval if bound is not None)])


def _encode_data_url(source: ImageSource) -> str:
    """Return a JPEG thumbnail as a data URL. Re-encoding also removes the camera's metadata."""
    image, buffer = source.open(), io.BytesIO()
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image.info.clear()
    image.save(buffer, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
