"""The benchmark base class, and the paired comparison of model variants on a benchmark."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from cast_export.benchmarks.comparison import (
    FEW_CLUSTERS_NOTE,
    MIN_INTERVAL_CLUSTERS,
    Comparison,
    Difference,
    Metric,
    MetricDirection,
)
from cast_export.benchmarks.inputs import BenchmarkInputs, RowOrigin, normalize_benchmark_rows
from cast_export.benchmarks.logs import is_log_row
from cast_export.benchmarks.statistics import BootstrapSamples, ClusterBootstrap
from cast_export.datasets.image_lookup import is_image_name, normalize_image_id
from cast_export.datasets.readers import read_rows
from cast_export.datasets.rows import ID_COLUMNS, Row, normalize_id
from cast_export.dialogue import Completion, Decoding, ImageSource, Request
from cast_export.errors import InputError
from cast_export.generation.reasoning import strip_reasoning

RESAMPLE_COUNT = 2000
_NO_IMAGES_NOTE = (
    "Questions whose image is not named are resampled one by one, so the intervals may be too narrow. "
    "Give the benchmark's data to resample images."
)
_REASONING_ONLY_NOTE = (
    "A completion that ends before its reasoning does is scored as an empty answer. "
    "Generate again with thinking off, or with more new tokens."
)


class Item(NamedTuple):
    """One prompt of a benchmark. `split` and `id` together identify it in an answer file."""

    id: str
    image: ImageSource | None
    prompt: str
    split: str = ""
    origin: RowOrigin | None = None  # None if the question is generated


@dataclass(frozen=True)
class Answer:
    """A completion and its verdict. Answer files from other tools supply only `raw_text`."""

    raw_text: str
    yes_margin: float | None = None
    verdict: str | None = None  # the judge's completion, or the annotators' marks
    is_truncated: bool | None = None  # whether it reached `max_new_tokens`; None if unknown

    @cached_property
    def text(self) -> str:
        """What scorers, judges and annotators read: `raw_text` without a leading reasoning block."""
        return strip_reasoning(self.raw_text)

    @cached_property
    def verdict_text(self) -> str:
        """`verdict` without a leading reasoning block; "" if there is no verdict."""
        return strip_reasoning(self.verdict or "")

    @property
    def has_reasoning(self) -> bool:
        return self.text != self.raw_text.strip()


type AnswersByVariant = Mapping[str, Sequence[Answer]]


class MetricEstimate(NamedTuple):
    """One metric of one model variant, with its bootstrap distribution."""

    key: str
    label: str
    samples: BootstrapSamples
    direction: MetricDirection = None
    decimals: int = 1
    mask: ArrayLike | None = None  # the items that it is computed on, shape [item_count]; None for all
    has_difference: bool = True  # whether to report its difference from the first variant


class Benchmark(ABC):
    """A list of items, their decoding settings, and the metrics that score one answer per item."""

    name: str
    decoding: Decoding
    supported_options: frozenset[str] = frozenset()  # benchmark-specific keywords of `evaluate` and `score`
    supports_prompt_template = False  # `prompt` may replace the benchmark's prompt, not only wrap it
    requires_data = True
    is_long_form = False  # answers are long enough for their perplexity to be meaningful
    keeps_undefined_metrics = False  # report a metric that is undefined for every variant as not measurable
    answers_include_questions = False  # the official format adds the answers to the question file
    skips_unanswered_items = False  # `score` omits an item without an answer instead of raising
    verifies_questions = False  # an answer row that quotes a question must quote its item's
    missing_verdict_note: str | None = None  # reported while any answer has no verdict
    answer_columns: tuple[str, ...] = (
        "model_prediction",
        "model_answer",
        "prediction",
        "response",
        "output",
        "answer",
        "caption",
        "text",
    )

    def __init__(self, items: Iterable[Item], notes: Iterable[str] = ()) -> None:
        self.items = tuple(items)
        self.notes = list(notes)
        self.detected_labels: list[dict[str, Any]] = []  # rows of the run's labels.jsonl
        if not self.items:
            raise InputError(f"The data has no questions for {self.name}. Check data=PATH.")

    @classmethod
    @abstractmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        """Read the benchmark from files in its official format."""

    @classmethod
    def read_answer_rows(cls, path: Path) -> Iterator[Row]:
        """Yield the rows of the answer file at `path`."""
        return normalize_benchmark_rows(read_rows(path))

    @classmethod
    def get_row_id(cls, row: Row) -> str:
        """Return the id of a question row or of another tool's answer row, or "" if it has none."""
        return normalize_id(row.get_text(*ID_COLUMNS) or "")

    @classmethod
    def get_row_splits(cls, row: Row) -> tuple[str, ...]:
        """Return the splits that a question row, or another tool's answer row, names."""
        return ()

    def with_decoding(self, decoding: Decoding) -> Self:
        """Return a copy that generates with `decoding`."""
        benchmark = copy(self)
        benchmark.decoding = decoding
        return benchmark

    def with_token_limit(self, max_new_tokens: int | None) -> Self:
        """Return a copy that generates at most `max_new_tokens`; None keeps the limit.

        A higher limit also removes the stop string, which would end a completion inside its reasoning.
        """
        limit = max_new_tokens or self.decoding.max_new_tokens
        stop = None if limit > self.decoding.max_new_tokens else self.decoding.stop
        return self.with_decoding(replace(self.decoding, max_new_tokens=limit, stop=stop))

    def is_matching_row(self, index: int, row: Row) -> bool:
        """Return False if the answer `row` evidently belongs to an item other than `items[index]`."""
        origin = self.items[index].origin
        if origin and (self.verifies_questions or is_log_row(row)):
            row_question = _normalize_question(row.get_text("question", "query") or origin.question)
            if _normalize_question(origin.question) not in row_question:
                return False
        image, row_image = self.items[index].image, row.get("image")
        if image is None or not isinstance(row_image, str):
            return True
        if not (is_image_name(row_image) and is_image_name(image.name)):
            return True
        return normalize_image_id(row_image) == normalize_image_id(image.name)

    @abstractmethod
    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        """Yield the metrics of `answers`, which has one answer per item."""

    def score_variants(
        self, answers: AnswersByVariant, bootstrap: ClusterBootstrap
    ) -> tuple[dict[str, list[MetricEstimate]], list[str]]:
        """Return each variant's metrics, and the notes that depend on `answers`."""
        return {variant: list(self.estimate_metrics(answers[variant], bootstrap)) for variant in answers}, []

    def write_extra_files(self, output_directory: Path, answers: AnswersByVariant) -> None:  # noqa: B027
        """Write benchmark-specific files into a run's `output_directory`. By default there are none."""

    def get_cluster_ids(self) -> Sequence[Hashable]:
        """Return each item's resampling unit. Answers about one image are not independent."""
        return [item.image.key if item.image else item.id for item in self.items]

    def make_requests(self) -> list[Request]:
        """Return one request per image, with its distinct prompts."""
        images = {_get_image_key(item.image): item.image for item in self.items}
        prompts: dict[str | None, dict[str, None]] = {key: {} for key in images}
        for item in self.items:
            prompts[_get_image_key(item.image)][item.prompt] = None
        return [Request(image, tuple(prompts[key])) for key, image in images.items()]

    def collect_answers(self, completions: Iterable[Sequence[Completion]]) -> list[Answer]:
        """Return one answer per item, from the `completions` of `make_requests()`."""
        answers = {
            (_get_image_key(request.image), prompt): Answer(
                completion.text.strip(),
                completion.yes_margin,
                is_truncated=len(completion.tokens) >= self.decoding.max_new_tokens,
            )
            for request, request_completions in zip(self.make_requests(), completions, strict=True)
            for prompt, completion in zip(request.prompts, request_completions, strict=True)
        }
        return [answers[_get_image_key(item.image), item.prompt] for item in self.items]


def estimate_length(
    answers: Sequence[Answer], bootstrap: ClusterBootstrap, mask: ArrayLike | None = None
) -> MetricEstimate:
    """Return the mean word count over `mask`. A shorter answer lowers hallucination rates by itself."""
    word_counts = [len(answer.text.split()) for answer in answers]
    return MetricEstimate("length", "Length, words", bootstrap.compute_mean(word_counts, mask), mask=mask)


def estimate_count(key: str, label: str, mask: ArrayLike, bootstrap: ClusterBootstrap) -> MetricEstimate:
    """Return the count of items in the boolean `mask`, shape [item_count]. It gets no difference."""
    return MetricEstimate(key, label, bootstrap.compute_sum(mask), decimals=0, has_difference=False)


def estimate_unparsed_count(mask: ArrayLike, bootstrap: ClusterBootstrap) -> MetricEstimate:
    """Return the count of answers to yes/no questions that are neither, given their boolean `mask`."""
    return estimate_count("unreadable", "Neither yes nor no", mask, bootstrap)


def _estimate_incomplete_counts(
    benchmark: Benchmark, answers: AnswersByVariant, bootstrap: ClusterBootstrap
) -> Iterator[tuple[str, MetricEstimate]]:
    """Yield (variant, count) of long answers at the token limit, then of completions with only reasoning."""
    for variant, variant_answers in answers.items():
        is_truncated = [answer.is_truncated for answer in variant_answers]
        if benchmark.is_long_form and None not in is_truncated:
            mask = np.array(is_truncated, bool)
            yield variant, estimate_count("truncated", "Hit the token limit", mask, bootstrap)
    masks = {
        variant: np.array([answer.has_reasoning and not answer.text for answer in variant_answers])
        for variant, variant_answers in answers.items()
    }
    if any(mask.any() for mask in masks.values()):
        for variant, mask in masks.items():
            yield variant, estimate_count("reasoning_only", "Reasoning without an answer", mask, bootstrap)


def compare_completions(
    benchmark: Benchmark, completions: Mapping[str, Iterable[Sequence[Completion]]]
) -> Comparison:
    """Compare each variant with the first, given its `completions` of `benchmark.make_requests()`."""
    return compare_answers(
        benchmark, {name: benchmark.collect_answers(completions[name]) for name in completions}
    )


def compare_answers(benchmark: Benchmark, answers: AnswersByVariant, notes: Iterable[str] = ()) -> Comparison:
    """Compare each variant with the first.

    Args:
        benchmark: The benchmark that scores the answers.
        answers: One answer per item, by variant name. The first variant is the baseline.
        notes: Notes on the origin of `answers`, reported after the benchmark's own.
    """
    baseline, *candidates = answers
    bootstrap = ClusterBootstrap(benchmark.get_cluster_ids(), RESAMPLE_COUNT if candidates else 0)
    estimates_by_variant, scoring_notes = benchmark.score_variants(answers, bootstrap)
    estimates_by_key: dict[str, dict[str, MetricEstimate]] = {}
    for variant, variant_estimates in estimates_by_variant.items():
        for estimate in variant_estimates:
            estimates_by_key.setdefault(estimate.key, {})[variant] = estimate
    for variant, estimate in _estimate_incomplete_counts(benchmark, answers, bootstrap):
        estimates_by_key.setdefault(estimate.key, {})[variant] = estimate
    metrics = {}
    for key, estimates in estimates_by_key.items():
        first = next(iter(estimates.values()))
        finite = {name: estimate for name, estimate in estimates.items() if np.isfinite(estimate.samples[0])}
        if finite or benchmark.keeps_undefined_metrics:
            metrics[key] = Metric(
                label=first.label,
                better=first.direction,
                decimals=first.decimals,
                values={name: float(finite[name].samples[0]) if name in finite else None for name in answers},
                differences={
                    name: _compute_difference(finite[name], finite[baseline], bootstrap)
                    for name in candidates
                    if first.has_difference and name in finite and baseline in finite
                },
            )
    all_notes = [*benchmark.notes, *notes]
    if benchmark.missing_verdict_note and any(
        answer.verdict is None for variant_answers in answers.values() for answer in variant_answers
    ):
        all_notes.append(benchmark.missing_verdict_note)
    all_notes += scoring_notes
    if candidates and not any(item.image for item in benchmark.items):
        all_notes.append(_NO_IMAGES_NOTE)
    if "reasoning_only" in metrics:
        all_notes.append(_REASONING_ONLY_NOTE)
    if any(low is None for metric in metrics.values() for _, low, _ in metric.differences.values()):
        all_notes.append(FEW_CLUSTERS_NOTE)
    return Comparison(
        benchmark=benchmark.name,
        arms=tuple(answers),
        image_count=len({item.image.key for item in benchmark.items if item.image}),
        question_count=len(benchmark.items),
        metrics=metrics,
        notes=tuple(all_notes),
    )


def _compute_difference(
    candidate: MetricEstimate, baseline: MetricEstimate, bootstrap: ClusterBootstrap
) -> Difference:
    samples = candidate.samples - baseline.samples
    if min(map(bootstrap.count_clusters, (candidate.mask, baseline.mask))) < MIN_INTERVAL_CLUSTERS:
        return Difference(float(samples[0]), None, None)
    low, high = np.percentile(samples[np.isfinite(samples)], [2.5, 97.5])
    return Difference(float(samples[0]), float(low), float(high))


def _normalize_question(question: str) -> str:
    """Return the letters and digits of `question`, without the instruction that lmms-eval replaces."""
    return re.sub(r"[\W_]|please answer yes or no", "", question.lower())


def _get_image_key(image: ImageSource | None) -> str | None:
    return None if image is None else image.key
