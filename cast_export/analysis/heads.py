"""The heads that the probes select, the stability of that selection, and the accuracy of other selections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cast_export.benchmarks import Pope
from cast_export.calibration.grid_search import measure_accuracy, search_grid
from cast_export.calibration.shifts import measure_shifts
from cast_export.datasets import Sample
from cast_export.inference.model import Model
from cast_export.plan import Plan
from cast_export.utils.progress import disable_progress, track_progress

_LAYER_RANGE_COUNT = 4


def describe_probes(plan: Plan) -> dict[str, Any]:
    """Return the probe accuracies of `plan`, and the (layer, head) indices of its steered heads."""
    assert plan.probe_accuracy is not None
    return {
        "accuracy": plan.probe_accuracy.tolist(),
        "top_k": plan.steered_head_count,
        "chosen": np.argwhere(plan.strengths).tolist(),
        "chosen_by_layer": np.count_nonzero(plan.strengths, axis=1).tolist(),
    }


def compute_head_overlaps(
    model: Model, plan: Plan, samples: Sequence[Sample], query: str, seed: int
) -> dict[str, Any]:
    """Return the fraction of the steered heads that fewer samples, or logistic probes, also select.

    Args:
        model: The base model.
        plan: The paper's recipe with SVM probes on all of `samples`.
        samples: The train set. Its first eighth, quarter and half are probed again.
        query: The caption query of `plan`.
        seed: The seed of `plan`.
    """

    def compute_overlap(subset: Sequence[Sample], probe: str) -> float:
        with disable_progress():
            subset_plan = measure_shifts(model, subset, [query], probe, seed).with_top_heads()
        return np.count_nonzero(subset_plan.strengths * plan.strengths) / plan.steered_head_count

    sample_counts = [
        count
        for count in sorted({len(samples) // divisor for divisor in (8, 4, 2)})
        if len({sample.image.key for sample in samples[:count]}) > 1
    ]
    return {
        "by_samples": [
            {"samples": count, "overlap": compute_overlap(samples[:count], "svm")}
            for count in track_progress(sample_counts, "Probing fewer samples", unit="size")
        ],
        "logistic": compute_overlap(samples, "logistic"),
    }


def run_ablations(model: Model, plan: Plan, pope: Pope) -> dict[str, Any]:
    """Return yes/no accuracy with the top K heads of each layer range, and over the α × K grid.

    Args:
        model: The base model.
        plan: Supplies the shifts and the probe accuracies.
        pope: Questions on held-out images.
    """
    layer_count = len(plan.strengths)
    partitions = np.array_split(np.arange(layer_count), min(_LAYER_RANGE_COUNT, layer_count))
    layer_ranges = [*((int(indices[0]), int(indices[-1])) for indices in partitions), (0, layer_count - 1)]
    return {
        "questions": len(pope.items),
        "base_accuracy": measure_accuracy(model, None, pope),
        "layer_ranges": [
            {"layers": layers, "accuracy": measure_accuracy(model, plan.with_top_heads(layers=layers), pope)}
            for layers in track_progress(layer_ranges, "Layer ranges", unit="range")
        ],
        "grid": [
            {"alpha": result.alpha, "top_k": result.top_k, "accuracy": result.accuracy}
            for result in search_grid(model, plan, pope)
        ],
    }
