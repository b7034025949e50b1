"""MHumanEval: blind human annotation of answers for hallucination."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from cast_export.benchmarks.base import (
    Answer,
    AnswersByVariant,
    Benchmark,
    Item,
    MetricEstimate,
    estimate_length,
)
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.statistics import ClusterBootstrap
from cast_export.datasets.readers import read_rows
from cast_export.dialogue import Decoding
from cast_export.errors import InputError
from cast_export.utils.cache import compute_digest

SHEET_FILE = Path("marking/sheet.csv")
_MAX_PREVIEW_SIZE = 1600


class MHumanEval(Benchmark):
    """An answer's verdict has one `yes` or `no` per annotator, separated by spaces."""

    name = "MHumanEval"
    decoding = Decoding(max_new_tokens=512)
    supported_options = frozenset({"marks"})
    is_long_form = True
    missing_verdict_note = f"Not marked yet: fill in {SHEET_FILE}, then run `cast-export score --marks FILE`."

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        image_rows = inputs.read_image_rows()
        return cls(
            Item(cls.get_row_id(row) or str(index), image, row.require_question())
            for index, (row, image) in enumerate(image_rows)
        )

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        marks = [(answer.verdict or "").split() for answer in answers]
        if all(marks):
            rate = bootstrap.compute_percent([votes.count("yes") / len(votes) for votes in marks])
            yield MetricEstimate("hallucination_rate", "Hallucination rate", rate, "lower")
            if len(marks[0]) > 1:
                yield MetricEstimate(
                    "agreement",
                    "All markers agree, %",
                    bootstrap.compute_percent([len(set(votes)) == 1 for votes in marks]),
                )
        yield estimate_length(answers, bootstrap)

    def write_extra_files(self, output_directory: Path, answers: AnswersByVariant) -> None:
        """Write the sheet, one row per distinct answer. Sorting by hash shuffles the rows without a key."""
        sheet = output_directory / SHEET_FILE
        (sheet.parent / "images").mkdir(parents=True)
        image_paths = {}
        for number, request in enumerate(self.make_requests(), 1):
            if request.image:
                image_paths[request.image.key] = f"images/{number:03}.jpg"
                image = request.image.open()
                image.thumbnail((_MAX_PREVIEW_SIZE, _MAX_PREVIEW_SIZE))
                image.save(sheet.parent / image_paths[request.image.key], quality=90)
        rows = {
            (
                _compute_answer_code(item, answer),
                image_paths[item.image.key],
                _escape_cell(item.prompt),
                _escape_cell(answer.text),
                "",
            )
            for variant_answers in answers.values()
            for item, answer in zip(self.items, variant_answers, strict=True)
            if item.image
        }
        with sheet.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM to detect UTF-8
            header = ("code", "image", "question", "answer", "hallucinated (yes or no)")
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows([header, *sorted(rows)])

    def apply_marks(self, answers: Sequence[Answer], sheets: Sequence[Path]) -> list[Answer]:
        """Return copies of `answers` with verdicts from `sheets`, one completed sheet per annotator."""
        codes = [_compute_answer_code(item, answer) for item, answer in zip(self.items, answers, strict=True)]
        columns = []
        for sheet in sheets:
            marks = {
                row.require_text("code").lower(): "yes"
                if row.parse_boolean("hallucinated (yes or no)", "hallucinated")
                else "no"
                for row in read_rows(sheet)
            }
            if missing_codes := [code for code in codes if code not in marks]:
                raise InputError(
                    f"{sheet} has no row for {len(missing_codes)} of the answers, "
                    f"such as {missing_codes[0]}. "
                    "Give the whole sheet that was written with these answers."
                )
            columns.append([marks[code] for code in codes])
        return [
            replace(answer, verdict=" ".join(votes)) for answer, *votes in zip(answers, *columns, strict=True)
        ]


def _compute_answer_code(item: Item, answer: Answer) -> str:
    """Return the row id. The `r` prefix stops a spreadsheet from parsing it as a number."""
    return "r" + compute_digest([item.id, answer.raw_text.split()])[:10]


def _escape_cell(cell: str) -> str:
    """Return `cell` as text. A spreadsheet would run `=...` as a formula, and parse `1/2` as a date."""
    return cell if cell[:1].isalpha() else f"'{cell}"
