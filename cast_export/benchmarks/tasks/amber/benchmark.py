"""AMBER's items and metrics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cast_export.benchmarks.base import (
    Answer,
    Benchmark,
    Item,
    MetricEstimate,
    estimate_length,
    estimate_unparsed_count,
)
from cast_export.benchmarks.comparison import format_count
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.statistics import BootstrapSamples, ClusterBootstrap, divide_or_nan
from cast_export.benchmarks.tasks.amber.files import ANNOTATIONS_FILE, RELATION_FILE, AmberFiles
from cast_export.benchmarks.tasks.amber.nouns import NounFinder
from cast_export.benchmarks.tasks.closed import Closed, parse_leading_yes_no
from cast_export.datasets.rows import Row
from cast_export.dialogue import Decoding
from cast_export.errors import InputError

_GENERATIVE = "generative"
# The dimensions that each type of yes/no question counts towards.
_DIMENSIONS = {
    "discriminative-hallucination": ("existence",),
    "discriminative-attribute-state": ("attribute", "state"),
    "discriminative-attribute-number": ("attribute", "number"),
    "discriminative-attribute-action": ("attribute", "action"),
    "discriminative-relation": ("relation",),
    "relation": ("relation",),
}
_TYPE_COLUMNS = ("type", "task_type", "category")
_CAPTION_NOTE = (
    "Unlike AMBER's script, nouns are matched by word list, with no tagger and no word-vector similarity."
)
_YES_NO_NOTE = "No is the positive class. Unlike AMBER's script, an answer is read by its first word."


class Annotation(NamedTuple):
    """The ground truth of a question: `is_yes` for a yes/no question, and object lists for a caption."""

    question_type: str
    is_yes: bool = False
    present_objects: tuple[str, ...] = ()
    target_objects: tuple[str, ...] = ()  # absent, and likely to be hallucinated


class CaptionCounts(NamedTuple):
    """The numerators and denominators of the caption metrics, for one item."""

    nouns: int = 0
    hallucinated_nouns: int = 0
    present_objects: int = 0
    covered_objects: int = 0
    target_objects: int = 0
    mentioned_targets: int = 0


class CaptionScorer:
    """Scores captions with the `associations` of relation.json and the `safe_words` of safe_words.txt."""

    def __init__(self, associations: Mapping[str, Sequence[str]], safe_words: frozenset[str]) -> None:
        self.associations, self._safe_words = associations, safe_words
        self._noun_finder = NounFinder(chain(associations, *associations.values()))

    def count_mentions(self, text: str, annotation: Annotation) -> CaptionCounts:
        """Return the counts of the caption `text`. A safe word counts only towards `nouns`."""
        nouns = list(self._noun_finder.find_nouns(text))
        scored_nouns = [noun for noun in nouns if noun not in self._safe_words]
        present, targets = map(self._index_objects, (annotation.present_objects, annotation.target_objects))
        hallucinated = [noun for noun in scored_nouns if noun not in present]
        return CaptionCounts(
            len(nouns),
            len(hallucinated),
            len(annotation.present_objects),
            len({present[noun] for noun in scored_nouns if noun in present}),
            len(annotation.target_objects),
            len({targets[noun] for noun in hallucinated if noun in targets}),
        )

    def _index_objects(self, objects: Sequence[str]) -> dict[str, int]:
        """Map each word to one index of `objects`. As in the official script, associations have priority."""
        associated = [(word, index) for index, name in enumerate(objects) for word in self.associations[name]]
        return dict(reversed([*associated, *((name, index) for index, name in enumerate(objects))]))


class Amber(Benchmark):
    name = "AMBER"
    decoding = Decoding(max_new_tokens=512)
    skips_unanswered_items = True  # the official script scores whichever responses it is given
    verifies_questions = True  # VLMEvalKit's `index` is not AMBER's `id`
    keeps_undefined_metrics = True

    def __init__(
        self, items: Sequence[Item], annotations: Sequence[Annotation], caption_scorer: CaptionScorer | None
    ) -> None:
        """Take one of `annotations` per item. `caption_scorer` is None if no item is a caption."""
        super().__init__(items)
        self._annotations, self._caption_scorer = annotations, caption_scorer
        self._is_caption = np.array([annotation.question_type == _GENERATIVE for annotation in annotations])
        self.is_long_form = bool(self._is_caption.any())
        if self.is_long_form:
            self.notes.append(_CAPTION_NOTE)
        else:
            self.decoding = Closed.decoding
        if not self._is_caption.all():
            self.notes.append(_YES_NO_NOTE)

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        """Read queries with annotations.json, or rows that have their own ground truth."""
        files = AmberFiles.from_inputs(inputs)
        read_annotations = cache(files.read_annotations)
        answered_ids = inputs.answered_ids
        items, annotation_rows = [], []
        query_ids: set[str] = set()
        for source, _, rows in replace(inputs, data=files.query_sources).read_sources():
            indexed_rows = [(index, cls.get_row_id(row), row) for index, row in enumerate(rows)]
            query_ids.update(row_id for _, row_id, _ in indexed_rows)
            selected_rows = [
                (i, row) for i, row_id, row in indexed_rows if not answered_ids or row_id in answered_ids
            ]
            for row, image, origin in inputs.resolve_questions(source, selected_rows):
                item = Item(cls.get_row_id(row), image, row.require_question(), origin=origin)
                has_truth = row.get_text(*_TYPE_COLUMNS) and row.find_column("truth", "answer")
                if not has_truth and item.id not in read_annotations():
                    raise row.make_error(
                        f"the id {item.id!r} is not in {ANNOTATIONS_FILE}. Keep AMBER's ids."
                    )
                items.append(item)
                annotation_rows.append(row if has_truth else read_annotations()[item.id])
        if answered_ids and not files.has_explicit_queries and not inputs.samples:
            for item_id, row in read_annotations().items():  # the official script needs no queries
                if item_id in answered_ids and item_id not in query_ids:
                    items.append(Item(item_id, None, ""))
                    annotation_rows.append(row)
        if not items:
            raise InputError(
                f"data={inputs.data[0]} has no AMBER query{' that is answered' if answered_ids else ''}. "
                "Give a file such as query_all.json."
            )
        annotations = [_parse_annotation(row) for row in annotation_rows]
        scorer = None
        if any(annotation.question_type == _GENERATIVE for annotation in annotations):
            scorer = CaptionScorer(files.read_associations(), files.read_safe_words())
            for row, annotation in zip(annotation_rows, annotations, strict=True):
                for name in (*annotation.present_objects, *annotation.target_objects):
                    if name not in scorer.associations:
                        raise row.make_error(f"{name!r} is not in {RELATION_FILE}. Use files of one release.")
        amber = cls(items, annotations, scorer)
        if answered_ids and not inputs.samples and (unanswered_ids := query_ids - answered_ids):
            amber.notes.append(
                f"Without an answer, so not scored: {format_count(len(unanswered_ids), 'prompt')}."
            )
        return amber

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        estimates: list[MetricEstimate] = []
        if self._caption_scorer:
            estimates += self._estimate_caption_metrics(answers, self._caption_scorer, bootstrap)
        if not self._is_caption.all():
            estimates += self._estimate_yes_no_metrics(answers, bootstrap)
        samples = {estimate.key: estimate.samples for estimate in estimates}
        if samples.keys() >= {"chair", "f1"}:
            combined = (100 - samples["chair"] + samples["f1"]) / 2
            yield MetricEstimate("amber_score", "AMBER score", combined, "higher")
        yield from estimates

    def _estimate_caption_metrics(
        self, answers: Sequence[Answer], scorer: CaptionScorer, bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        mask = self._is_caption
        nouns, hallucinated, present, covered, targets, mentioned = np.transpose(
            [
                scorer.count_mentions(answer.text, annotation) if is_caption else CaptionCounts()
                for answer, annotation, is_caption in zip(answers, self._annotations, mask, strict=True)
            ]
        )
        chair, cover, cog = (
            _compute_ratio(numerator, denominator, bootstrap)
            for numerator, denominator in ((hallucinated, nouns), (covered, present), (mentioned, targets))
        )
        yield MetricEstimate("chair", "CHAIR", chair, "lower", mask=mask)
        yield MetricEstimate("cover", "Cover", cover, "higher", mask=mask)
        yield MetricEstimate(
            "hal", "Hal", bootstrap.compute_percent(hallucinated > 0, mask), "lower", mask=mask
        )
        yield MetricEstimate("cog", "Cog", cog, "lower", mask=mask)
        yield estimate_length(answers, bootstrap, mask)

    def _estimate_yes_no_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        predictions = [parse_leading_yes_no(answer.text) for answer in answers]
        says_yes, says_no = (np.array([p is value for p in predictions]) for value in (True, False))
        is_no = np.array([not annotation.is_yes for annotation in self._annotations])
        masks = {"": ~self._is_caption} | {
            name: np.array([name in _DIMENSIONS.get(a.question_type, ()) for a in self._annotations])
            for name in dict.fromkeys(chain(*_DIMENSIONS.values()))
        }
        for name, mask in masks.items():
            if not mask.any():
                continue
            true_no = mask & says_no & is_no
            metrics = {
                "Accuracy": bootstrap.compute_percent(np.where(is_no, says_no, says_yes), mask),
                "Precision": bootstrap.compute_percent(is_no, mask & says_no),
                "Recall": bootstrap.compute_percent(says_no, mask & is_no),
                "F1": _compute_ratio(2 * true_no, mask * (says_no.astype(int) + is_no), bootstrap),
            }
            for label, samples in metrics.items():
                key, label = (
                    (f"{name}/{label.lower()}", f"{name}: {label}") if name else (label.lower(), label)
                )
                yield MetricEstimate(key, label, samples, "higher", mask=mask)
        yield estimate_unparsed_count(masks[""] & ~says_yes & ~says_no, bootstrap)


def _compute_ratio(
    numerators: NDArray[np.int_], denominators: NDArray[np.int_], bootstrap: ClusterBootstrap
) -> BootstrapSamples:
    """Return the ratio of the sums of two arrays of shape [item_count], in percent."""
    return 100 * divide_or_nan(bootstrap.compute_sum(numerators), bootstrap.compute_sum(denominators))


def _parse_annotation(row: Row) -> Annotation:
    question_type = row.require_text(*_TYPE_COLUMNS).lower()
    if question_type in _DIMENSIONS:
        return Annotation(question_type, row.parse_boolean("truth", "answer"))
    if question_type != _GENERATIVE:
        raise row.make_error(
            f"{question_type!r} is not a question type of AMBER. "
            f"Use one of {_GENERATIVE}, {', '.join(_DIMENSIONS)}."
        )
    present, targets = row.get("truth"), row.get("hallu")
    if not (isinstance(present, list) and isinstance(targets, list)):
        raise row.make_error('`truth` and `hallu` must be lists. Write them like ["sky", "grass"].')
    return Annotation(question_type, False, tuple(map(str, present)), tuple(map(str, targets)))
