"""HallusionBench: the same questions on an image, on its edited copies, and on no image."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from cast_export.benchmarks.base import Answer, Item, MetricEstimate, estimate_count
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.judge import JudgedBenchmark
from cast_export.benchmarks.statistics import ClusterBootstrap
from cast_export.datasets.rows import IMAGE_COLUMNS, Row, normalize_id

_ID_COLUMNS = ("category", "subcategory", "set_id", "figure_id", "question_id")
_VLMEVALKIT_INDEX = re.compile(
    r"(?P<category>V[DS])_(?P<subcategory>[^_]+)_(?P<visual_input>\d)"
    r"_(?P<set_id>\d+)_(?P<figure_id>\d+)_(?P<question_id>\d+)"
)


def parse_verdict(verdict: str) -> str | None:
    """Return the word after `Verdict:`, or else the only one of the three verdict words in `verdict`."""
    text = re.sub(r"not\s+correct", "incorrect", verdict.lower())
    words = re.findall(r"\b(correct|incorrect|unclear)\b", text.rpartition("verdict:")[2])
    return words[0] if len(set(words)) == 1 else None


class Hallusion(JudgedBenchmark):
    name = "HallusionBench"
    judge_prompt = """\
Compare a model's answer with the reference, which is true.

Question: {question}
Reference: {reference}
The model's answer: {answer}

The answer is correct if it agrees with the reference on what was asked, incorrect if it contradicts it, and
unclear if it commits to neither side. End with a line that holds "Verdict:" and one of those three words."""

    def __init__(self, items: Sequence[Item], rows: Sequence[Row]) -> None:
        super().__init__(
            items,
            [
                {"question": row.require_question(), "reference": row.require_text("gt_answer_details")}
                for row in rows
            ],
        )
        self._ids = [tuple(normalize_id(row.require_text(name)) for name in _ID_COLUMNS) for row in rows]
        self._visual_input = np.array([normalize_id(row.require_text("visual_input")) for row in rows])

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        items, selected_rows = [], []
        for source, _, source_rows in inputs.read_sources():
            rows = [_add_image_name(_expand_index(row)) for row in source_rows]
            image_rows = inputs.resolve_images(source, filter(_has_image, rows))
            images = {cls.get_row_id(row): image for row, image in image_rows}
            set_ids = {_get_set_id(row) for row, _ in image_rows}
            for row in rows:
                item_id = cls.get_row_id(row)
                if item_id in images or (
                    not _has_image(row) and (inputs.samples is None or _get_set_id(row) in set_ids)
                ):
                    items.append(Item(item_id, images.get(item_id), row.require_question()))
                    selected_rows.append(row)
        return cls(items, selected_rows)

    @classmethod
    def read_answer_rows(cls, path: Path) -> Iterator[Row]:
        return map(_expand_index, super().read_answer_rows(path))

    @classmethod
    def get_row_id(cls, row: Row) -> str:
        return "/".join(normalize_id(row.require_text(name)) for name in _ID_COLUMNS)

    def get_cluster_ids(self) -> Sequence[tuple[str, ...]]:
        """Return the set ids. A set is an image with all its edited copies."""
        return [id_parts[:3] for id_parts in self._ids]

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        verdicts = np.array([parse_verdict(answer.verdict_text) or "" for answer in answers])
        is_parsed = verdicts != ""
        if is_parsed.any():
            is_text_only = np.array(
                [id_parts[0].upper() == "VS" and id_parts[3] == "0" for id_parts in self._ids]
            )
            is_correct = (verdicts == "correct") | ((verdicts == "unclear") & is_text_only)
            is_hard = self._visual_input == "2"
            question_ids, figure_ids = (
                [(*id_parts[:3], id_parts[4]) for id_parts in self._ids],
                [id_parts[:4] for id_parts in self._ids],
            )
            yield MetricEstimate(
                "q_acc", "qAcc", bootstrap.compute_group_accuracy(is_correct, question_ids), "higher", 2
            )
            yield MetricEstimate(
                "f_acc",
                "fAcc",
                bootstrap.compute_group_accuracy(is_correct, figure_ids, ~is_text_only),
                "higher",
                2,
                ~is_text_only,
            )
            yield MetricEstimate(
                "easy_a_acc",
                "Easy aAcc",
                bootstrap.compute_percent(is_correct, ~is_hard),
                "higher",
                2,
                ~is_hard,
            )
            yield MetricEstimate(
                "hard_a_acc",
                "Hard aAcc",
                bootstrap.compute_percent(is_correct, is_hard),
                "higher",
                2,
                is_hard,
            )
            yield MetricEstimate("a_acc", "aAcc", bootstrap.compute_percent(is_correct), "higher", 2)
            yield estimate_count("unclear", "Judged unclear", verdicts == "unclear", bootstrap)
        yield from self.estimate_common_metrics(answers, is_parsed, bootstrap)


def _expand_index(row: Row) -> Row:
    """Return a VLMEvalKit `row` with the official columns, which its `index` packs; any other as is."""
    if not (match := _VLMEVALKIT_INDEX.fullmatch(row.get_text("index") or "")):
        return row
    return row.replace(
        **match.groupdict(), gt_answer_details=row.get("gt_answer_details", "answer"), answer=None
    )


def _get_set_id(row: Row) -> tuple[str, ...]:
    return tuple(normalize_id(row.require_text(name)) for name in _ID_COLUMNS[:3])


def _has_image(row: Row) -> bool:
    return normalize_id(row.require_text("visual_input")) != "0"


def _add_image_name(row: Row) -> Row:
    """Return `row` with an image. Result files omit the file name, which follows from the ids."""
    if row.get(*IMAGE_COLUMNS) is not None:
        return row
    return row.replace(image=f"{'/'.join(_get_set_id(row))}_{normalize_id(row.require_text('figure_id'))}")
