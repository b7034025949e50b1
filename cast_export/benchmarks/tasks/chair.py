"""CHAIR: the rate at which captions mention objects that are absent from the image."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cast_export.benchmarks.base import (
    Answer,
    AnswersByVariant,
    Benchmark,
    Item,
    MetricEstimate,
    estimate_length,
)
from cast_export.benchmarks.comparison import format_count
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.statistics import ClusterBootstrap, divide_or_nan
from cast_export.datasets import Dataset, Mention, Sample, Vocabulary, list_detected_labels
from cast_export.datasets.builtin import infer_label_space, is_mosaic
from cast_export.datasets.image_lookup import normalize_image_id
from cast_export.datasets.questions import merge_labeled_samples
from cast_export.datasets.rows import IMAGE_COLUMNS, Row
from cast_export.datasets.samples import LabelSpace
from cast_export.dialogue import Completion, Decoding

PROMPT = "Please describe this image in detail."
_NGRAM_SIZE = 4


def compute_repetition_rate(text: str) -> float:
    """Return the fraction of word 4-grams in `text` that repeat an earlier one. It detects looping."""
    words = text.split()
    ngrams = list(zip(*(words[start:] for start in range(_NGRAM_SIZE)), strict=False))
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


class Chair(Benchmark):
    name = "CHAIR"
    decoding = Decoding(max_new_tokens=512)
    supported_options = frozenset({"synonyms"})
    supports_prompt_template = True
    is_long_form = True
    skips_unanswered_items = True  # the convention is to caption 500 of the annotated images
    keeps_undefined_metrics = True

    def __init__(
        self,
        samples: Sequence[Sample],
        vocabulary: Vocabulary | None = None,
        prompts: Sequence[str] = (PROMPT,),
        label_space: LabelSpace | None = None,
    ) -> None:
        """Create one item per distinct image.

        Args:
            samples: Samples with object lists.
            vocabulary: The vocabulary to infer `label_space` with; None for the built-in one.
            prompts: Caption prompts, assigned to the images in turn.
            label_space: The whole dataset's classes. By default it is inferred from `samples`.
        """
        label_space = label_space or infer_label_space(samples, vocabulary)
        self.vocabulary = label_space.vocabulary
        self._samples = [
            image.canonicalize_labels(self.vocabulary) for image in merge_labeled_samples(samples)
        ]
        super().__init__(
            Item(normalize_image_id(image.image.name), image.image, prompt)
            for image, prompt in zip(self._samples, cycle(prompts))
        )
        self._labels = [image.objects or frozenset() for image in self._samples]
        self._present_classes = [
            (image.objects or frozenset()).union(image.detected or ()) for image in self._samples
        ]
        all_classes = frozenset(self.vocabulary.names)
        with_coco = label_space.classes | self.vocabulary.coco_classes
        without_detector = with_coco if label_space.is_mostly_coco else label_space.classes
        self._scored_classes = [
            all_classes if is_mosaic(image) else without_detector if image.detected is None else with_coco
            for image in self._samples
        ]
        self.notes.append(f"Vocabulary: {self.vocabulary.source}.")
        self.notes += _describe_unlisted_classes(label_space, self._samples)

    @classmethod
    def from_dataset(cls, dataset: Dataset, prompts: Sequence[str] = (PROMPT,)) -> Self:
        """Score the samples of `dataset` on all classes of the dataset that they were taken from."""
        chair = cls(dataset.samples, prompts=prompts, label_space=dataset.label_space)
        if any(sample.detected is not None for sample in dataset.samples):
            chair.notes.append(f"Object lists: {dataset.label_source}.")
        return chair

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        sources = [(source, rows) for source, _, rows in inputs.read_sources()]
        dataset, notes = inputs.read_labeled_dataset(sources, detect_unlisted_classes=True)
        chair = cls.from_dataset(dataset, (inputs.prompt_template or PROMPT,))
        chair.notes += notes
        chair.detected_labels = list_detected_labels(dataset)
        return chair

    @classmethod
    def get_row_id(cls, row: Row) -> str:
        """Return the image id. LLaVA's scripts put it in `question_id`."""
        return normalize_image_id(row.get_text(*IMAGE_COLUMNS) or super().get_row_id(row))

    def find_mentions(self, index: int, text: str) -> tuple[list[Mention], list[Mention]]:
        """Return the correct and the hallucinated mentions in `text`, a caption of `items[index]`."""
        mentions = self.vocabulary.find_mentions(text)
        present, unsure, scored = (
            self._present_classes[index],
            self._samples[index].unsure,
            self._scored_classes[index],
        )
        hallucinated = [m for m in mentions if m.name in scored and m.name not in present | unsure]
        return [m for m in mentions if m.name in present], hallucinated

    def score_variants(
        self, answers: AnswersByVariant, bootstrap: ClusterBootstrap
    ) -> tuple[dict[str, list[MetricEstimate]], list[str]]:
        """Score every variant on the same images: a label that any variant mentions is matchable for all."""
        is_measurable, notes = self._find_measurable_images(answers.values())
        estimates = {
            variant: list(self._estimate_masked_metrics(variant_answers, bootstrap, is_measurable))
            for variant, variant_answers in answers.items()
        }
        return estimates, notes

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        return self._estimate_masked_metrics(answers, bootstrap, self._find_measurable_images([answers])[0])

    def _find_measurable_images(
        self, answer_lists: Iterable[Sequence[Answer]]
    ) -> tuple[NDArray[np.bool_], list[str]]:
        """Return a mask, shape [item_count], of images whose labels a caption can match, and any note."""
        is_user_image = np.array([not is_mosaic(image) for image in self._samples])
        counts = Counter(
            name for image in self._samples if not is_mosaic(image) for name in image.objects or ()
        )
        unmatched = {name for name in counts if not self.vocabulary.is_known_english(name)}
        if unmatched:
            unmatched -= {
                mention.name
                for answers in answer_lists
                for answer in answers
                for mention in self.vocabulary.find_mentions(answer.text)
            }
        if 2 * sum(counts[name] for name in unmatched) > counts.total():
            is_excluded = is_user_image
        else:  # a minority of unmatched labels in Latin script may be rare English words
            unmatched = {name for name in unmatched if not _has_latin_letter(name)}
            is_excluded = np.array([bool(labels & unmatched) for labels in self._labels])
        if not unmatched:
            return ~is_excluded, []
        return ~is_excluded, [
            f"CHAIR and recall are not measurable on {format_count(int(is_excluded.sum()), 'image')}: "
            f"no caption matches {format_count(len(unmatched), 'label')}. "
            "Give their English words in a synonyms file."
        ]

    def _estimate_masked_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap, mask: NDArray[np.bool_]
    ) -> Iterator[MetricEstimate]:
        """Yield the metrics, with CHAIR and recall over the images in `mask`, shape [item_count]."""
        mentions = [self.find_mentions(index, answer.text) for index, answer in enumerate(answers)]
        correct_counts = mask * [len(correct) for correct, _ in mentions]
        hallucinated_counts = mask * [len(hallucinated) for _, hallucinated in mentions]
        label_counts = mask * [len(labels) for labels in self._labels]
        recalled_counts = mask * [
            len(labels.intersection(mention.name for mention in correct))
            for labels, (correct, _) in zip(self._labels, mentions, strict=True)
        ]
        chair_s = bootstrap.compute_percent(hallucinated_counts > 0, mask)
        chair_i = divide_or_nan(
            bootstrap.compute_sum(hallucinated_counts),
            bootstrap.compute_sum(correct_counts + hallucinated_counts),
        )
        recall = divide_or_nan(bootstrap.compute_sum(recalled_counts), bootstrap.compute_sum(label_counts))
        yield MetricEstimate("chair_s", "CHAIR_S", chair_s, "lower", mask=mask)
        yield MetricEstimate("chair_i", "CHAIR_I", 100 * chair_i, "lower", mask=mask)
        yield MetricEstimate("recall", "Recall", 100 * recall, "higher", mask=label_counts > 0)
        yield estimate_length(answers, bootstrap)
        repetition = bootstrap.compute_percent([compute_repetition_rate(answer.text) for answer in answers])
        yield MetricEstimate("repetition", "Repetition, %", repetition, "lower")

    def select_examples(
        self, completions: Mapping[str, Iterable[Sequence[Completion]]], count: int = 4
    ) -> list[dict[str, Any]]:
        """Return `count` images with their captions: first those on which any variant hallucinates.

        The selection does not depend on which variant scores better.

        Args:
            completions: The completions of `make_requests()`, by variant name.
            count: The maximum example count.
        """
        answers = {variant: self.collect_answers(completions[variant]) for variant in completions}
        examples: list[dict[str, Any]] = []
        for index, sample in enumerate(self._samples):
            example: dict[str, Any] = {
                "image": sample.image.key,
                "name": sample.image.name,
                "labels": sorted(self._present_classes[index]),
            }
            for variant, variant_answers in answers.items():
                text = variant_answers[index].text
                _, hallucinated = self.find_mentions(index, text)
                example[variant] = {"text": text, "wrong": [[m.start, m.end] for m in hallucinated]}
            examples.append(example)
        examples.sort(key=lambda example: not any(example[variant]["wrong"] for variant in answers))
        return examples[:count]


def _describe_unlisted_classes(label_space: LabelSpace, images: Sequence[Sample]) -> Iterator[str]:
    """Yield notes on how the COCO classes that no row lists are scored."""
    unlisted = label_space.unlisted_coco_classes
    if not unlisted:
        return
    if any(image.detected is not None for image in images):
        yield "COCO classes that no row lists are model-labelled, and do not count towards recall."
    if any(
        image.detected is None and not is_mosaic(image) and not unlisted <= image.unsure for image in images
    ):
        yield (
            "Without detector labels, COCO classes that no row lists count as absent: at least half of the "
            "labels are COCO classes."
            if label_space.is_mostly_coco
            else f"Without detector labels, only the {len(label_space.classes)} classes that the labels name "
            "are scored: most labels are not COCO classes."
        )


def _has_latin_letter(label: str) -> bool:
    return any(unicodedata.name(character, "").startswith("LATIN") for character in label)
