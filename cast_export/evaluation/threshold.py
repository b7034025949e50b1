"""The threshold-shift baseline: the first model with a yes/no threshold tuned on other images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cast_export.benchmarks import Answer, Benchmark, Pope
from cast_export.benchmarks.comparison import format_count
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.registry import read_benchmark
from cast_export.benchmarks.tasks.pope import apply_threshold
from cast_export.datasets.questions import NEGATIVE_SAMPLINGS
from cast_export.errors import InputError
from cast_export.evaluation.runner import CacheableGenerator, generate_cached

THRESHOLD_VARIANT_NAME = "threshold shift"


def read_tuning_set(benchmark: Benchmark, inputs: BenchmarkInputs, threshold_data: str | Path) -> Pope:
    """Return the questions to tune the threshold on.

    Args:
        benchmark: The test set. The result has its splits and decoding settings.
        inputs: The options that `benchmark` was read with.
        threshold_data: The data, which must have no image in common with `benchmark`.
    """
    # The best threshold depends on the difficulty of the negatives, so use the same sampling strategies.
    test_splits = {item.split for item in benchmark.items}
    splits = tuple(split for split in NEGATIVE_SAMPLINGS if split in test_splits) or NEGATIVE_SAMPLINGS
    tuning_set = read_benchmark(
        Pope, replace(inputs, data=(threshold_data,), default_splits=splits, search_data_directory=True)
    )
    if overlap := set(benchmark.get_cluster_ids()).intersection(tuning_set.get_cluster_ids()):
        raise InputError(
            f"threshold_data={threshold_data} shares {format_count(len(overlap), 'image')} with the "
            "benchmark's data, which would inflate the threshold shift's score. Give other images."
        )
    return tuning_set.with_decoding(benchmark.decoding)


def shift_threshold(
    generator: CacheableGenerator, answers: Sequence[Answer], tuning_set: Pope
) -> tuple[list[Answer], str]:
    """Return the `answers` of `generator` under its best threshold on `tuning_set`, and a note on it."""
    completions = generate_cached(generator, tuning_set.make_requests(), tuning_set.decoding)
    threshold = tuning_set.find_best_threshold(tuning_set.collect_answers(completions))
    note = f"Threshold shift: {generator.name} says yes above a margin of {threshold:.2f}."
    return apply_threshold(answers, threshold), note
