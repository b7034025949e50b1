"""Questions with one short reference answer, such as VQA-RAD's closed ones."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from cast_export.benchmarks.base import Answer, Benchmark, Item, MetricEstimate, estimate_unparsed_count
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.statistics import ClusterBootstrap
from cast_export.datasets.rows import Row
from cast_export.dialogue import Decoding

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
type IndexedRows = Iterable[tuple[int, Row]]


def matches_reference(reference: str, text: str) -> bool:
    """Return whether `text` starts with `reference`. Repeating "left or right" does not match."""
    expected, actual = _normalize_words(reference), _normalize_words(text)
    return actual[: len(expected)] == expected and actual[len(expected) : len(expected) + 1] != ["or"]


def parse_leading_yes_no(text: str) -> bool | None:
    """Return True if `text` starts with the word yes, False if with no, and otherwise None."""
    return True if matches_reference("yes", text) else False if matches_reference("no", text) else None


def _normalize_words(text: str) -> list[str]:
    words = [_DIGITS.get(word, word) for word in re.findall(r"\d+(?:\.\d+)?|[^\W\d_]+", text.lower())]
    return [word for word in words if word not in ("a", "an", "the")] or words or [text]


class Closed(Benchmark):
    name = "Closed answers"
    decoding = Decoding(max_new_tokens=16)
    answer_columns = ("model_answer", "prediction", "response", "text", "answer")

    def __init__(self, items: Sequence[Item], references: Sequence[str], notes: Sequence[str] = ()) -> None:
        super().__init__(items, notes)
        self._references = references

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        items: list[Item] = []
        references, notes = [], []
        for source, _, rows in inputs.read_sources():
            selected_rows, source_notes = cls._select_rows(enumerate(rows))
            notes += source_notes
            for row, image, origin in inputs.resolve_questions(source, selected_rows):
                prompt = f"{row.require_question()}\nAnswer with a single word or phrase."
                items.append(Item(cls.get_row_id(row) or str(len(items)), image, prompt, origin=origin))
                references.append(row.require_text("answer", "gt_answer", "label"))
        return cls(items, references, notes)

    @staticmethod
    def _select_rows(indexed_rows: IndexedRows) -> tuple[IndexedRows, list[str]]:
        """Return the rows to evaluate, each after its index in the data, and notes on the selection."""
        return indexed_rows, []

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        is_correct = [
            matches_reference(reference, answer.text)
            for reference, answer in zip(self._references, answers, strict=True)
        ]
        yield MetricEstimate("accuracy", "Accuracy", bootstrap.compute_percent(is_correct), "higher")
        is_yes_no = np.array([_normalize_words(text) in (["yes"], ["no"]) for text in self._references])
        if is_yes_no.any():
            is_unparsed = [parse_leading_yes_no(answer.text) is None for answer in answers]
            yield estimate_unparsed_count(is_yes_no & is_unparsed, bootstrap)


class VqaRad(Closed):
    name = "VQA-RAD"

    @staticmethod
    def _select_rows(indexed_rows: IndexedRows) -> tuple[IndexedRows, list[str]]:
        """Keep the closed test questions. The published file also has training and open questions."""
        rows = list(indexed_rows)
        test_rows = [
            (index, row)
            for index, row in rows
            if (row.get_text("phrase_type") or "").lower().startswith("test")
        ] or rows
        closed_rows = [
            (index, row)
            for index, row in test_rows
            if (row.get_text("answer_type") or row.require_text("answer")).lower() in ("closed", "yes", "no")
        ]
        note = f"{len(closed_rows):,} of the data's {len(rows):,} questions are closed test questions."
        return closed_rows, [note]
