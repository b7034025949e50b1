"""The minimum cluster count for a confidence interval."""

import pytest

from cast_export.benchmarks import Answer, Chair, Comparison, Controls, Difference, compare_answers
from cast_export.benchmarks.comparison import FEW_CLUSTERS_NOTE, MIN_INTERVAL_CLUSTERS
from cast_export.datasets import Sample
from cast_export.datasets.image_lookup import ImageName


def compare_captions(image_count, hallucinated_count):
    samples = [Sample(ImageName(f"{n}.jpg", str(n)), objects=frozenset({"cat"})) for n in range(image_count)]
    steered = [Answer("A dog." if index < hallucinated_count else "A cat.") for index in range(image_count)]
    return compare_answers(Chair(samples), {"base": [Answer("A cat.")] * image_count, "steered": steered})


@pytest.mark.parametrize("image_count", [1, MIN_INTERVAL_CLUSTERS - 1])
def test_difference_few_images_has_no_interval(image_count):
    comparison = compare_captions(image_count, image_count)
    metric = comparison.metrics["chair_s"]
    assert metric.differences["steered"] == Difference(100, None, None)
    assert (metric.format_difference("steered"), metric.get_verdict("steered")) == ("+100.0", None)
    assert FEW_CLUSTERS_NOTE in comparison.table()
    assert Comparison.from_dict(comparison.as_dict()) == comparison


def test_difference_minimum_image_count_has_interval():
    comparison = compare_captions(MIN_INTERVAL_CLUSTERS, 10)
    assert " to " in comparison.metrics["chair_s"].format_difference("steered")
    assert FEW_CLUSTERS_NOTE not in comparison.notes


def test_interval_zero_width_is_hidden_and_keeps_verdict():
    metric = compare_captions(30, 30).metrics["chair_s"]
    assert (metric.format_difference("steered"), metric.get_verdict("steered")) == ("+100.0", "worse")


def test_interval_masked_metric_counts_its_own_clusters():
    controls = Controls(5)
    answers = [Answer("red")] * len(controls.items)
    comparison = compare_answers(controls, {"base": answers, "steered": answers})
    assert comparison.difference("colour", "steered").low is None
    assert comparison.difference("text", "steered").low == 0
    assert Comparison.from_dict(comparison.as_dict()) == comparison


def test_from_dict_few_images_drops_stored_interval():
    comparison = Comparison.from_dict(compare_captions(30, 15).as_dict() | {"images": 4})
    assert comparison.difference("chair_s", "steered") == Difference(50, None, None)
    assert FEW_CLUSTERS_NOTE in comparison.notes
