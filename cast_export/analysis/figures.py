"""Plot the results in analysis.json."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cast_export.dialogue import ImageSource

type Results = Mapping[str, Any]
_STYLE: Any = {
    "text.parse_math": False,  # a question may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "figure.constrained_layout.use": True,
}
_BLUE, _GRAY = "#2166ac", "#999999"


def write_figures(results: Results, images: Sequence[ImageSource], directory: Path) -> None:
    """Save one PNG for each analysis.

    Args:
        results: The content of analysis.json.
        images: One image for each entry of `results["attention"]`.
        directory: An existing directory to write to.
    """
    with rc_context(_STYLE):
        figures = {
            "change-rate": _plot_change_rates(results["change_rate"]),
            "probe-accuracy": _plot_probe_accuracy(results["probes"]),
            "overlap": _plot_overlaps(results["overlap"], results["samples"]),
            "attention": _plot_attention_maps(results["attention"], images),
        }
        if ablations := results.get("ablations"):
            figures |= {"layer-ranges": _plot_layer_ranges(ablations), "grid": _plot_grid(ablations)}
        for name, figure in figures.items():
            figure.savefig(directory / f"{name}.png", dpi=120)


def _plot_head_heatmap(axes: Any, values: Any, title: str, **style: Any) -> Any:
    """Plot `values`, of shape [layer_count, head_count], with layers on the x axis."""
    axes.set(title=title, xlabel="Layer", ylabel="Head")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return axes.imshow(np.transpose(values), origin="lower", aspect="auto", **style)


def _plot_change_rates(rates: Results) -> Figure:
    figure = Figure(figsize=(12, 3.4))
    *heatmap_axes, layer_axes = figure.subplots(1, 3)
    color_limit = np.percentile(np.abs(rates["caption"]["by_head"]), 95)
    labels = {"caption": "Caption query", "control": "Another question"}
    for axes, (name, label), color in zip(heatmap_axes, labels.items(), (_BLUE, _GRAY), strict=True):
        title = f"{label}: {rates[name]['share_of_heads_rising']:.0%} of heads rise"
        heatmap = _plot_head_heatmap(
            axes, rates[name]["by_head"], title, cmap="RdBu", vmin=-color_limit, vmax=color_limit
        )
        layer_axes.plot(rates[name]["by_layer"], ".-", color=color, label=label)
    figure.colorbar(heatmap, ax=heatmap_axes, format=PercentFormatter(1), extend="both", pad=0.02)
    layer_axes.axhline(0, color="black", linewidth=0.6)
    layer_axes.set(title="By layer", xlabel="Layer")
    layer_axes.yaxis.set_major_formatter(PercentFormatter(1))
    layer_axes.legend(frameon=False)
    figure.suptitle("Change in attention to the image, against a question")
    return figure


def _plot_probe_accuracy(probes: Results) -> Figure:
    figure = Figure(figsize=(8, 3.6))
    axes = figure.subplots()
    title = f"Held-out probe accuracy; dots mark the top {probes['top_k']} heads"
    figure.colorbar(
        _plot_head_heatmap(axes, probes["accuracy"], title, cmap="Blues"), format=PercentFormatter(1)
    )
    layer_indices, head_indices = np.transpose(probes["chosen"])
    axes.scatter(layer_indices, head_indices, color="white", edgecolor="black", s=28)
    return figure


def _plot_bars(labels: Sequence[str], values: Sequence[float], **axis_labels: str) -> Figure:
    figure = Figure(figsize=(6.4, 3.6))
    axes = figure.subplots()
    axes.bar_label(axes.bar(labels, values, color=_BLUE), fmt="%.1f")
    axes.set(ylim=(0, 108), **axis_labels)
    return figure


def _plot_overlaps(overlap: Results, sample_count: int) -> Figure:
    fractions = {f"SVM\n{entry['samples']} samples": entry["overlap"] for entry in overlap["by_samples"]}
    fractions[f"Logistic\n{sample_count} samples"] = overlap["logistic"]
    title = f"Top heads shared with the SVM's on {sample_count} samples"
    return _plot_bars(
        list(fractions), [100 * fraction for fraction in fractions.values()], title=title, ylabel="%"
    )


def _plot_layer_ranges(ablations: Results) -> Figure:
    accuracies = {"none": ablations["base_accuracy"]}
    accuracies |= {"{}–{}".format(*entry["layers"]): entry["accuracy"] for entry in ablations["layer_ranges"]}
    return _plot_bars(
        list(accuracies),
        list(accuracies.values()),
        title="Held-out yes/no accuracy",
        xlabel="Layers steered",
        ylabel="%",
    )


def _plot_grid(ablations: Results) -> Figure:
    grid_results, base_accuracy = ablations["grid"], ablations["base_accuracy"]
    alphas, top_k_values = (sorted({result[key] for result in grid_results}) for key in ("alpha", "top_k"))
    accuracies = np.reshape([result["accuracy"] for result in grid_results], (len(alphas), len(top_k_values)))
    color_limit = 1.5 * max(
        np.abs(accuracies - base_accuracy).max(), 1
    )  # keeps colors light under black text
    figure = Figure(figsize=(6.4, 4.2))
    axes = figure.subplots()
    axes.imshow(
        accuracies,
        origin="lower",
        aspect="auto",
        cmap="RdBu",
        vmin=base_accuracy - color_limit,
        vmax=base_accuracy + color_limit,
    )
    for (row, column), accuracy in np.ndenumerate(accuracies):
        axes.text(column, row, f"{accuracy:.1f}", ha="center", va="center")
    axes.set_xticks(range(len(top_k_values)), top_k_values)
    axes.set_yticks(range(len(alphas)), alphas)
    axes.set(title=f"Held-out yes/no accuracy (unsteered: {base_accuracy:.1f})", xlabel="K", ylabel="α")
    return figure


def _plot_attention_maps(examples: Sequence[Results], images: Sequence[ImageSource]) -> Figure:
    figure = Figure(figsize=(11, 3 * len(examples)))
    for row, example, image_source in zip(
        figure.subplots(len(examples), 4, squeeze=False), examples, images, strict=True
    ):
        image = image_source.open()
        image.thumbnail((512, 512))
        # A percentile, because a few patches are attention sinks: scaled to them, the rest would be black.
        color_limit = np.percentile(list(example["maps"].values()), 95)
        for axes in row:
            axes.imshow(image, extent=(0, image.width, image.height, 0))
            axes.set_axis_off()
        row[0].set_title(textwrap.fill(example["question"], 34, max_lines=2), fontsize=9)
        for axes, (name, weights) in zip(row[1:], example["maps"].items(), strict=True):
            style = {"cmap": "inferno", "alpha": 0.7, "vmin": 0, "vmax": color_limit}
            axes.imshow(weights, extent=(0, image.width, image.height, 0), **style)
            axes.set_title(
                f"{name.capitalize()}: {example['image_share'][name]:.1%} on the image", fontsize=9
            )
    return figure
