"""Color, counting, reading and text-only questions, on which steering must not regress."""

import re
from collections.abc import Iterator, Sequence
from typing import Self

from cast_export.benchmarks.base import Answer, Benchmark, Item, MetricEstimate
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.statistics import ClusterBootstrap
from cast_export.datasets import ControlQuestion, make_control_questions
from cast_export.dialogue import Decoding

SYNTHETIC_IMAGE_COUNT = 24
_SKILL_LABELS = {"colour": "Colour", "counting": "Counting", "reading": "Reading", "text": "Text only"}


def is_correct(question: ControlQuestion, text: str) -> bool:
    """Return whether the first candidate word in `text` is an answer, so listing every color fails."""
    candidates = {*question.answers, *question.distractors}
    return next((w for w in re.findall(r"\w+", text.lower()) if w in candidates), None) in question.answers


class Controls(Benchmark):
    name = "Controls"
    decoding = Decoding(max_new_tokens=20)
    requires_data = False

    def __init__(self, image_count: int = SYNTHETIC_IMAGE_COUNT, seed: int = 0) -> None:
        self._questions = make_control_questions(image_count, seed)
        super().__init__(
            Item(f"{q.image.name}/{q.skill}" if q.image else q.prompt, q.image, q.prompt)
            for q in self._questions
        )

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        return cls(inputs.samples or SYNTHETIC_IMAGE_COUNT, inputs.seed)

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        correctness = [is_correct(q, answer.text) for q, answer in zip(self._questions, answers, strict=True)]
        yield MetricEstimate("accuracy", "Accuracy", bootstrap.compute_percent(correctness), "higher")
        for skill, label in _SKILL_LABELS.items():
            mask = [question.skill == skill for question in self._questions]
            yield MetricEstimate(
                skill, label, bootstrap.compute_percent(correctness, mask), "higher", mask=mask
            )
