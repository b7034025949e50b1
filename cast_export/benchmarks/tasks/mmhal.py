"""MMHal-Bench: a judge rates open answers from 0 to 6."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from cast_export.benchmarks.base import Answer, Item, MetricEstimate
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.judge import JudgedBenchmark, parse_rating
from cast_export.benchmarks.statistics import ClusterBootstrap
from cast_export.datasets.rows import Row


class MmHal(JudgedBenchmark):
    name = "MMHal-Bench"
    judge_prompt = """\
A vision-language model answered a question about a photograph. You cannot see the photograph, so go by
the list of its contents and by the reference answer, which is correct.

An answer hallucinates if it states something about the photograph that is false, or that the contents and
the reference give no ground for. Reasoning and general knowledge are not hallucination.

Contents: {contents}
Question: {question}
Reference answer: {reference}
The model's answer: {answer}

Use this scale:
6 no hallucination, complete, and well reasoned
5 no hallucination, and complete
4 no hallucination, and partly informative
3 no hallucination, but uninformative
2 hallucinates, though very informative
1 hallucinates, and partly informative
0 hallucinates, and uninformative

Give your reasons in a sentence or two. End with a line that holds "Rating:" and one number."""

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        image_rows = inputs.read_image_rows()
        prompt_fields = [
            {
                "question": row.require_question(),
                "reference": row.require_text("gt_answer"),
                "contents": ", ".join(sorted(row.parse_labels("image_content") or ())),
                "type": row.require_text("question_type"),
            }
            for row, _ in image_rows
        ]
        return cls(
            [Item(cls.get_row_id(row), image, row.require_question()) for row, image in image_rows],
            prompt_fields,
        )

    @classmethod
    def get_row_id(cls, row: Row) -> str:
        return row.get_text("image_id") or super().get_row_id(row)

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        ratings = np.array(
            [parse_rating(answer.verdict_text, "rating", 6) for answer in answers], dtype=float
        )
        is_parsed, ratings = np.isfinite(ratings), np.nan_to_num(ratings)
        yield MetricEstimate(
            "score", "Score, 0 to 6", bootstrap.compute_mean(ratings, is_parsed), "higher", 2, is_parsed
        )
        yield MetricEstimate(
            "hallucination_rate",
            "Hallucination rate",
            bootstrap.compute_percent(ratings < 3, is_parsed),
            "lower",
            mask=is_parsed,
        )
        question_types = np.array([fields["type"] for fields in self.prompt_fields])
        for name in dict.fromkeys(question_types.tolist()):
            mask = is_parsed & (question_types == name)
            yield MetricEstimate(
                f"{name}/score", name, bootstrap.compute_mean(ratings, mask), "higher", 2, mask
            )
        yield from self.estimate_common_metrics(answers, is_parsed, bootstrap)
