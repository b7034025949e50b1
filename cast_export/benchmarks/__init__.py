"""Benchmarks, their scorers, and paired comparison. Nothing here imports torch."""

from cast_export.benchmarks.base import Answer, Benchmark, compare_answers, compare_completions
from cast_export.benchmarks.comparison import Comparison, Difference
from cast_export.benchmarks.tasks.chair import Chair
from cast_export.benchmarks.tasks.controls import Controls
from cast_export.benchmarks.tasks.pope import Pope

__all__ = [
    "Answer",
    "Benchmark",
    "Chair",
    "Comparison",
    "Controls",
    "Difference",
    "Pope",
    "compare_answers",
    "compare_completions",
]
