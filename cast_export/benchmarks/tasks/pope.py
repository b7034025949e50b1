"""POPE: yes/no questions on whether an object is in the image."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cast_export.benchmarks.base import (
    Answer,
    Benchmark,
    Item,
    MetricEstimate,
    estimate_count,
    estimate_unparsed_count,
)
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.logs import is_log_row
from cast_export.benchmarks.statistics import ClusterBootstrap, divide_or_nan
from cast_export.datasets import (
    Dataset,
    ObjectQuestion,
    Sample,
    add_article,
    list_detected_labels,
    make_object_questions,
)
from cast_export.datasets.image_lookup import normalize_image_id
from cast_export.datasets.layouts import is_pope_row, parse_queried_object
from cast_export.datasets.questions import NEGATIVE_SAMPLINGS, merge_labeled_samples
from cast_export.datasets.rows import OBJECT_COLUMNS, Row, normalize_object_name
from cast_export.dialogue import Decoding
from cast_export.errors import InputError

PROMPT_TEMPLATE = "Is there {an object} in the image?"


def is_yes_answer(text: str) -> bool:
    """Apply the official rule: `text` is a yes unless its first sentence has `No`, `no` or `not`."""
    return not {"No", "no", "not"}.intersection(text.partition(".")[0].replace(",", "").split(" "))


def is_unparsed_answer(text: str) -> bool:
    """Return whether the official rule reads `text` as a yes although its first sentence has no `yes`."""
    return is_yes_answer(text) and not re.search(r"\byes\b", text.partition(".")[0], re.IGNORECASE)


def format_question(template: str, name: str) -> str:
    """Substitute `name` for `{object}` in `template`, and `name` with its article for `{an object}`."""
    if "{object}" not in template and "{an object}" not in template:
        raise InputError(
            f"The question {template!r} has no object placeholder. Write it like {PROMPT_TEMPLATE!r}."
        )
    return template.replace("{an object}", add_article(name)).replace("{object}", name)


class Question(NamedTuple):
    item: Item
    object_name: str  # empty if it cannot be parsed from the prompt
    present: bool


class Pope(Benchmark):
    name = "POPE"
    decoding = Decoding(max_new_tokens=16, stop=".")
    supported_options = frozenset({"splits", "threshold_data", "synonyms"})
    supports_prompt_template = True

    def __init__(self, questions: Sequence[Question]) -> None:
        super().__init__(question.item for question in questions)
        self.present = np.array([question.present for question in questions])
        self._objects = np.array([question.object_name for question in questions])

    @classmethod
    def from_objects(
        cls,
        questions: Sequence[ObjectQuestion] | Mapping[str, Sequence[ObjectQuestion]],
        template: str = PROMPT_TEMPLATE,
    ) -> Pope:
        """Create from one list of `questions`, or a list per split. `template` is as in `format_question`."""
        splits = questions if isinstance(questions, Mapping) else {"": questions}
        return cls(
            [question for split in splits for question in _format_questions(splits[split], template, split)]
        )

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        """Read question files, and generate the splits for images with object lists."""
        questions: list[Question] = []
        sources = []
        for source, first_row, rows in inputs.read_sources():
            if (
                is_pope_row(first_row)
                or is_log_row(first_row)
                or (cls.get_row_splits(first_row) and not first_row.find_column(*OBJECT_COLUMNS))
            ):
                questions += cls._read_questions(inputs, source, rows, {q.item.split for q in questions})
            else:
                sources.append((source, rows))
        if not sources:
            return cls(questions)
        dataset, notes = inputs.read_labeled_dataset(sources, detect_unlisted_classes=False)
        for sampling in inputs.splits or inputs.default_splits:
            split = _make_split_name(sampling, {question.item.split for question in questions})
            object_questions = _restore_questions(
                dataset, [item_id for s, item_id in inputs.saved_items if s == split]
            )
            object_questions = object_questions or make_object_questions(
                dataset.samples, sampling, inputs.seed, vocabulary=dataset.vocabulary
            )
            if not object_questions:
                raise InputError(
                    "No image lacks an object that another has, so there is no negative question. "
                    "Give more images."
                )
            questions += _format_questions(object_questions, inputs.prompt_template or PROMPT_TEMPLATE, split)
        pope = cls(questions)
        pope.notes += notes
        pope.detected_labels = list_detected_labels(dataset)
        if pope.detected_labels:
            pope.notes.append(f"Object lists: {dataset.label_source}.")
        return pope

    @classmethod
    def _read_questions(
        cls, inputs: BenchmarkInputs, source: str | Path, rows: Iterable[Row], used_splits: set[str]
    ) -> list[Question]:
        """Return a question for each split that a row names. The other `rows` form one split."""
        indexed_rows = (
            (index, row)
            for index, row in enumerate(rows)
            if not inputs.splits or set(inputs.splits).intersection(cls.get_row_splits(row))
        )
        questions = []
        for number, (row, image, origin) in enumerate(inputs.resolve_questions(source, indexed_rows), 1):
            name, prompt = parse_queried_object(row) or "", origin.question
            if inputs.prompt_template:
                if not name:
                    raise row.make_error(
                        "the question does not match POPE's template. Put {question} in prompt=TEXT."
                    )
                prompt = format_question(inputs.prompt_template, name)
            splits = [s for s in cls.get_row_splits(row) if not inputs.splits or s in inputs.splits]
            for split in splits or [Path(source).stem]:
                item = Item(
                    cls.get_row_id(row) or str(number),
                    image,
                    prompt,
                    _make_split_name(split, used_splits),
                    origin,
                )
                questions.append(Question(item, name, row.parse_boolean("label", "answer")))
        if missing_splits := [s for s in inputs.splits if all(s not in q.item.split for q in questions)]:
            raise InputError(
                f"{source} already contains its questions, and none has the category {missing_splits[0]}. "
                f"Omit splits={missing_splits[0]}."
            )
        return questions

    @classmethod
    def get_row_splits(cls, row: Row) -> tuple[str, ...]:
        """Read `category` or `split`. VLMEvalKit lists a question once, with all its splits in one cell."""
        words = re.findall("[a-z]+", f"{row.get('category')} {row.get('split')}".lower())
        return tuple(dict.fromkeys(word for word in words if word in NEGATIVE_SAMPLINGS))

    def is_matching_row(self, index: int, row: Row) -> bool:
        """Also compare the object, because the three splits share their ids and images."""
        prompt = row.get_text("prompt", "question")
        return super().is_matching_row(index, row) and (
            prompt is None or self._objects[index] in normalize_object_name(prompt)
        )

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        says_yes = np.array([is_yes_answer(answer.text) for answer in answers])
        margins = _get_margins(answers)
        item_splits = np.array([item.split for item in self.items])
        estimates_by_split = {
            split: [
                estimate._replace(decimals=2, mask=item_splits == split)
                for estimate in self._estimate_split_metrics(
                    says_yes, margins, item_splits == split, bootstrap
                )
            ]
            for split in dict.fromkeys(item.split for item in self.items)
        }
        has_splits = len(estimates_by_split) > 1
        for estimates in zip(*estimates_by_split.values(), strict=True):
            yield estimates[0]._replace(
                label=estimates[0].label + (", mean of splits" if has_splits else ""),
                samples=np.mean([estimate.samples for estimate in estimates], axis=0),
                mask=None,
            )
        if margins is not None:
            class_masks = [self._objects == name for name in np.unique(self._objects) if name]
            auc = bootstrap.compute_auc(margins, self.present, class_masks)
            yield MetricEstimate("auc_within_class", "AUC within each object", auc, "higher", 2)
        yield estimate_count("true_yes", "Present, says yes", self.present & says_yes, bootstrap)
        yield estimate_count("false_no", "Present, says no", self.present & ~says_yes, bootstrap)
        yield estimate_count("false_yes", "Absent, says yes", ~self.present & says_yes, bootstrap)
        yield estimate_count("true_no", "Absent, says no", ~self.present & ~says_yes, bootstrap)
        yield estimate_unparsed_count([is_unparsed_answer(answer.text) for answer in answers], bootstrap)
        if has_splits:
            for split, split_estimates in estimates_by_split.items():
                for estimate in split_estimates:
                    yield estimate._replace(key=f"{split}/{estimate.key}", label=f"{split}: {estimate.label}")

    def _estimate_split_metrics(
        self,
        says_yes: NDArray[np.bool_],
        margins: NDArray[np.float64] | None,
        mask: NDArray[np.bool_],
        bootstrap: ClusterBootstrap,
    ) -> Iterator[MetricEstimate]:
        """Yield the classification metrics of the items in `mask`. Each array has shape [item_count]."""
        present, compute_percent = self.present, bootstrap.compute_percent
        yield MetricEstimate("accuracy", "Accuracy", compute_percent(says_yes == present, mask), "higher")
        yield MetricEstimate("precision", "Precision", compute_percent(present, mask & says_yes), "higher")
        yield MetricEstimate("recall", "Recall", compute_percent(says_yes, mask & present), "higher")
        true_positive_count = bootstrap.compute_sum(mask & says_yes & present)
        denominator = bootstrap.compute_sum(mask & says_yes) + bootstrap.compute_sum(mask & present)
        yield MetricEstimate("f1", "F1", 200 * divide_or_nan(true_positive_count, denominator), "higher")
        yield MetricEstimate("yes_share", "Says yes, %", compute_percent(says_yes, mask))
        if margins is not None:
            yield MetricEstimate("auc", "AUC", bootstrap.compute_auc(margins, present, [mask]), "higher")

    def find_best_threshold(self, answers: Sequence[Answer]) -> float:
        """Return the `yes_margin` threshold with the highest accuracy; among ties, the nearest to zero."""
        margins = _require_margins(answers)
        unique_margins, margin_indices = np.unique(margins, return_inverse=True)
        gains = np.cumsum([0, *np.bincount(margin_indices, np.where(self.present, -1, 1))])
        thresholds = np.concatenate(
            [
                [unique_margins[0] - 1],
                (unique_margins[:-1] + unique_margins[1:]) / 2,
                [unique_margins[-1] + 1],
            ]
        )
        return float(min(thresholds[gains == gains.max()], key=abs))


def apply_threshold(answers: Sequence[Answer], threshold: float) -> list[Answer]:
    """Return `answers` rewritten as Yes where `yes_margin` exceeds `threshold`, and No elsewhere."""
    predictions = _require_margins(answers) > threshold
    return [
        replace(answer, raw_text="Yes" if is_yes else "No")
        for answer, is_yes in zip(answers, predictions, strict=True)
    ]


def _format_questions(questions: Sequence[ObjectQuestion], template: str, split: str) -> list[Question]:
    return [
        Question(
            Item(f"{normalize_image_id(image.name)}/{name}", image, format_question(template, name), split),
            name,
            present,
        )
        for image, name, present in questions
    ]


def _restore_questions(dataset: Dataset, item_ids: Sequence[str]) -> list[ObjectQuestion]:
    """Rebuild a saved run's questions from its `image/object` ids, which alternate present and absent."""
    samples_by_id: dict[str, list[Sample]] = {}
    for sample in merge_labeled_samples(dataset.samples):
        samples_by_id.setdefault(normalize_image_id(sample.image.name), []).append(sample)
    questions = []
    for index, item_id in enumerate(item_ids):
        image_id, _, name = item_id.partition("/")
        candidates = [
            ObjectQuestion(
                sample.image, name, dataset.vocabulary.get_class_name(name) in (sample.objects or ())
            )
            for sample in samples_by_id.get(image_id, ())
        ]
        # Images in different subdirectories can share an id; the position identifies the correct label.
        questions += ([q for q in candidates if q.present == (index % 2 == 0)] or candidates)[:1]
    return questions


def _make_split_name(stem: str, used_names: set[str]) -> str:
    name = next(
        (
            sampling
            for sampling in NEGATIVE_SAMPLINGS
            if sampling in stem.lower() and sampling not in used_names
        ),
        stem,
    )
    return f"{name} {len(used_names) + 1}" if name in used_names else name


def _get_margins(answers: Sequence[Answer]) -> NDArray[np.float64] | None:
    """Return the margins, or None if any is missing or was read at the first token of a reasoning block."""
    margins = np.array([None if a.has_reasoning else a.yes_margin for a in answers], dtype=float)
    return margins if np.isfinite(margins).all() else None


def _require_margins(answers: Sequence[Answer]) -> NDArray[np.float64]:
    if any(answer.has_reasoning for answer in answers):
        raise InputError(
            "The model reasons before it answers, so its first token has no yes/no margin. "
            "Turn its thinking off, or omit threshold_data=PATH."
        )
    if (margins := _get_margins(answers)) is None:
        raise InputError("The model's yes/no margins are not finite. Run again with dtype=float32.")
    return margins
