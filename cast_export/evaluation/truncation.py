"""The truncation control: the first model's captions, cut to the recall of a steered variant."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from cast_export.benchmarks import Answer, Benchmark
from cast_export.benchmarks.base import AnswersByVariant
from cast_export.benchmarks.comparison import format_count
from cast_export.benchmarks.statistics import ClusterBootstrap

_RECALL_KEYS = {"CHAIR": "recall", "AMBER": "cover"}


def get_recall_key(benchmark: Benchmark) -> str | None:
    """Return the key of the metric that is the object recall of captions, or None if there is none."""
    return _RECALL_KEYS.get(benchmark.name) if benchmark.is_long_form else None


def truncate_to_recall(
    benchmark: Benchmark, answers: AnswersByVariant, steered_name: str
) -> tuple[list[Answer] | None, str]:
    """Return the first variant's answers at the lowest word limit that reaches a recall, and a note.

    Args:
        benchmark: A benchmark with a `get_recall_key`.
        answers: One answer per item, by variant name.
        steered_name: The variant whose recall is the target. The first variant's recall caps the target.

    Returns:
        None for the answers if recall is not measurable.
    """
    base_answers = next(iter(answers.values()))
    bootstrap = ClusterBootstrap(benchmark.get_cluster_ids(), 0)

    def compute_recall(candidate_answers: Sequence[Answer]) -> float:
        # The images that CHAIR can measure depend on the answers of all variants.
        estimates, _ = benchmark.score_variants({**answers, "": candidate_answers}, bootstrap)
        return next(float(e.samples[0]) for e in estimates[""] if e.key == get_recall_key(benchmark))

    def truncate_answers(word_limit: int) -> list[Answer]:
        return [_truncate_answer(answer, word_limit) for answer in base_answers]

    base_recall, steered_recall = compute_recall(base_answers), compute_recall(answers[steered_name])
    if math.isnan(base_recall):
        return None, f"There is no truncation control for {steered_name}: recall is not measurable."
    word_limits = range(1, max(len(answer.text.split()) for answer in base_answers))
    word_limit = 1 + bisect_left(
        word_limits, min(base_recall, steered_recall), key=lambda n: compute_recall(truncate_answers(n))
    )
    note = f"Truncation control for {steered_name}: at most {format_count(word_limit, 'word')}."
    if steered_recall > base_recall:
        note += " No limit reaches its recall, so this is the lowest that keeps the first model's."
    return truncate_answers(word_limit), note


def _truncate_answer(answer: Answer, word_limit: int) -> Answer:
    word_ends = [match.end() for match in re.finditer(r"\S+", answer.text)]
    if len(word_ends) <= word_limit:
        return answer
    # `is_truncated` refers to the token limit, which the shorter text does not reach.
    return replace(answer, raw_text=answer.text[: word_ends[word_limit - 1]], is_truncated=False)
