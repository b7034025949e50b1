"""GAVIE: a judge reads an image's dense captions, and rates accuracy and relevancy from 0 to 10."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from cast_export.benchmarks.base import Answer, Item, MetricEstimate
from cast_export.benchmarks.inputs import BenchmarkInputs, ImageRows
from cast_export.benchmarks.judge import JudgedBenchmark, parse_rating
from cast_export.benchmarks.statistics import ClusterBootstrap
from cast_export.datasets.image_lookup import normalize_image_id
from cast_export.datasets.rows import Row
from cast_export.errors import InputError

_BOX_COLUMNS = ("x", "y", "width", "height")


class Gavie(JudgedBenchmark):
    name = "GAVIE"
    judge_prompt = """\
A vision-language model followed an instruction about a photograph. You cannot see the photograph. These
phrases describe its regions, each with its box in pixels:

{captions}

Instruction: {question}
The model's answer: {answer}

Rate the answer twice, from 0 (worst) to 10 (best). Accuracy is how true it is to the photograph: take
points off for anything invented, including going along with a false premise. Relevancy is how directly it
does what the instruction asks, true or not.

Give your reasons in a sentence or two. End with two lines: "Accuracy:" and a number, then "Relevancy:" and
a number."""

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        """Read two sources: the questions, and Visual Genome's region_descriptions.json."""
        image_rows: ImageRows = []
        region_rows: dict[str, Row] = {}
        for source, first_row, rows in inputs.read_sources():
            if first_row.find_column("regions") and not first_row.get_question():
                region_rows |= {normalize_image_id(row.require_text("image_id", "id")): row for row in rows}
            else:
                image_rows += inputs.resolve_images(source, rows)
        prompt_fields = [
            {
                "question": row.require_question(),
                "captions": _format_captions(region_rows.get(cls.get_row_id(row), row)),
            }
            for row, _ in image_rows
        ]
        return cls(
            [Item(cls.get_row_id(row), image, row.require_question()) for row, image in image_rows],
            prompt_fields,
        )

    @classmethod
    def get_row_id(cls, row: Row) -> str:
        return normalize_image_id(row.get_text("image_id", "image") or "")

    def validate_prompt_fields(self) -> None:
        for item, fields in zip(self.items, self.prompt_fields, strict=True):
            if not fields["captions"]:
                raise InputError(
                    f"The judge needs dense captions, and image {item.id} has none. "
                    "Add Visual Genome's region_descriptions.json as a second data=PATH."
                )

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        ratings = np.array(
            [
                [parse_rating(answer.verdict_text, name, 10) for answer in answers]
                for name in ("accuracy", "relevanc[ye]")
            ],
            dtype=float,
        )
        is_parsed = np.isfinite(ratings).all(axis=0)
        for label, values in zip(("Accuracy", "Relevancy"), np.nan_to_num(ratings), strict=True):
            yield MetricEstimate(
                label.lower(),
                f"{label}, 0 to 10",
                bootstrap.compute_mean(values, is_parsed),
                "higher",
                2,
                is_parsed,
            )
        yield from self.estimate_common_metrics(answers, is_parsed, bootstrap)


def _format_box(region: Row) -> str:
    return ", ".join(f"{name} {region.require_text(name)}" for name in _BOX_COLUMNS)


def _format_captions(row: Row) -> str:
    regions = [Row(region, row.location) for region in row.get("regions") or ()]
    return "\n".join(
        f"{region.get_text('phrase')} ({_format_box(region)})"
        for region in regions
        if region.get_text("phrase")
    )
