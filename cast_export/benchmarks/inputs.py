"""A benchmark's data options, and the row and image loading that all benchmarks share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from cast_export.benchmarks.comparison import format_count
from cast_export.benchmarks.logs import flatten_log, get_document_index, is_log_row
from cast_export.datasets import Dataset, Vocabulary, label_objects
from cast_export.datasets.detector import Detection, apply_detections
from cast_export.datasets.formats.splits import EVALUATION_SPLITS
from cast_export.datasets.image_lookup import ImageFinder, get_image_reference, normalize_image_id
from cast_export.datasets.layouts import read_normalized_rows
from cast_export.datasets.loading import add_pope_labels, build_dataset, get_data_directory, read_label_space
from cast_export.datasets.questions import NEGATIVE_SAMPLINGS, NegativeSampling
from cast_export.datasets.readers import read_rows
from cast_export.datasets.rows import DATASET_CLASSES_COLUMN, IMAGE_COLUMNS, OBJECT_COLUMNS, Row
from cast_export.datasets.selection import get_subdirectory, select_round_robin
from cast_export.datasets.shared_images import resolve_shared_images
from cast_export.dialogue import ImageSource
from cast_export.errors import InputError

LABELS_FILE = "labels.jsonl"
type ImageRows = list[tuple[Row, ImageSource]]


class RowOrigin(NamedTuple):
    """The data row of a question. `row_index` is what lmms-eval logs as `doc_id`."""

    source: str
    row_index: int
    question: str


def normalize_benchmark_rows(rows: Iterator[Row]) -> Iterator[Row]:
    """Return `rows` with an lmms-eval log flattened, or with VLMEvalKit's shared image cells resolved."""
    first_rows = list(islice(rows, 1))
    all_rows = chain(first_rows, rows)
    return (
        iter(flatten_log(all_rows)) if any(map(is_log_row, first_rows)) else resolve_shared_images(all_rows)
    )


@dataclass(frozen=True)
class BenchmarkInputs:
    """The fields from `data` to `device` are the keywords of `evaluate` with the same names."""

    data: tuple[str | Path, ...] = ()
    images: str | Path | None = None
    samples: int | None = None  # the image count for each file; an image keeps all its questions
    seed: int = 0
    prompt: str | None = None
    synonyms: str | Path | None = None
    splits: tuple[NegativeSampling, ...] = ()
    category: str | None = None
    device: str = "auto"  # where the object detector runs
    open_images: bool = True  # False identifies images by name alone, so the detector cannot run
    answered_ids: frozenset[str] | None = None  # if set, a benchmark that allows it keeps only these ids
    default_splits: tuple[NegativeSampling, ...] = NEGATIVE_SAMPLINGS  # used if `splits` is empty
    data_splits: tuple[str, ...] = EVALUATION_SPLITS  # preferred in a local dataset that has several
    search_data_directory: bool = False  # look for images beside the data even if `images` is set

    # Set by `results.restore_run_inputs`.
    saved_labels_path: Path | None = None  # the labels.jsonl of the run that is being scored
    samples_in_row_order: bool = False  # the run took its first images, whatever their subdirectory
    saved_items: tuple[tuple[str, str], ...] = ()  # (split, item id) of questions that cannot be regenerated

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_file(self.synonyms)

    @property
    def prompt_template(self) -> str | None:
        """`prompt` if it replaces the benchmark's prompt; None if it wraps that with `{question}`."""
        return None if "{question}" in (self.prompt or "") else self.prompt

    def read_sources(self) -> Iterator[tuple[str | Path, Row, Iterator[Row]]]:
        """Yield each entry of `data`, its first row, and all its rows."""
        for source in self.data:
            rows = normalize_benchmark_rows(read_normalized_rows(source, self.vocabulary, self.data_splits))
            if (first_row := next(rows, None)) is None:
                raise InputError(f"data={source} has no rows with an image. Give the benchmark's data.")
            yield source, first_row, chain([first_row], rows)

    def read_image_rows(self) -> ImageRows:
        """Return the selected rows of every entry of `data`, each with its image."""
        return [pair for source, _, rows in self.read_sources() for pair in self.resolve_images(source, rows)]

    def resolve_questions(
        self, source: str | Path, indexed_rows: Iterable[tuple[int, Row]]
    ) -> list[tuple[Row, ImageSource | None, RowOrigin]]:
        """Return the rows of at most `samples` images, each with its image and its origin.

        Args:
            source: The entry of `data` that the rows come from.
            indexed_rows: The candidate rows, each after its index in `source`. Unless `open_images` is set,
                they need no image column: other tools' result files have none.
        """
        remaining_rows = iter(indexed_rows)
        first_rows = list(islice(remaining_rows, 1))
        all_rows = chain(first_rows, remaining_rows)
        selected_rows: Iterable[tuple[int, Row, ImageSource | None]]
        if self.open_images or any(row.find_column(*IMAGE_COLUMNS) for _, row in first_rows):
            selected_rows = self._resolve_indexed_images(source, all_rows, across_subdirectories=False)
        elif self.samples and first_rows:
            raise InputError(
                f"{source} names no images, so samples={self.samples} cannot select any. "
                "Give the benchmark's data as data=PATH."
            )
        else:
            selected_rows = ((index, row, None) for index, row in all_rows)
        return [
            (
                row,
                image,
                RowOrigin(
                    str(source), get_document_index(row) if is_log_row(row) else index, row.require_question()
                ),
            )
            for index, row, image in selected_rows
        ]

    def resolve_images(
        self, source: str | Path, rows: Iterable[Row], *, across_subdirectories: bool = False
    ) -> ImageRows:
        """Return the rows of at most `samples` images, each with its located and validated image.

        Args:
            source: The entry of `data` that `rows` come from.
            rows: The candidate rows.
            across_subdirectories: Select images round-robin by subdirectory. That also applies if `source`
                is a directory or its metadata file. Otherwise a published benchmark file keeps its order.
        """
        selected_rows = self._resolve_indexed_images(source, enumerate(rows), across_subdirectories)
        return [(row, image) for _, row, image in selected_rows]

    def _resolve_indexed_images(
        self, source: str | Path, indexed_rows: Iterable[tuple[int, Row]], across_subdirectories: bool
    ) -> list[tuple[int, Row, ImageSource]]:
        directories = [Path(self.images)] if self.images else []
        if self.search_data_directory or not directories:
            directories.append(get_data_directory(source))
        finder = ImageFinder(directories if self.open_images else [])
        is_round_robin = not self.samples_in_row_order and (
            across_subdirectories or Path(source).is_dir() or Path(source).stem == "metadata"
        )
        subdirectories: dict[str | bytes, str] = {}
        embedded_images: dict[bytes, bytes] = {}
        candidates = []
        for index, row in indexed_rows:
            reference = get_image_reference(row)
            is_new_embedded_image = isinstance(reference, bytes) and reference not in subdirectories
            if is_new_embedded_image and len(subdirectories) == self.samples:
                continue  # embedded images beyond `samples` are not held in memory
            if isinstance(reference, bytes) and isinstance(cell := row.get("image"), dict):
                # Hub datasets repeat the image in each of its questions. One copy stays in memory.
                reference = embedded_images.setdefault(reference, reference)
                row = row.replace(image=cell | {"bytes": reference})
            subdirectories.setdefault(reference, get_subdirectory(row) if is_round_robin else "")
            candidates.append((index, row, reference))
        references = list(subdirectories)
        selected = {references[i] for i in select_round_robin(list(subdirectories.values()), self.samples)}
        image_rows = [
            (index, row, finder.find_image(reference, row))
            for index, row, reference in candidates
            if reference in selected
        ]
        finder.check_decodable()
        return image_rows

    def read_labeled_dataset(
        self, sources: Sequence[tuple[str | Path, Iterable[Row]]], *, detect_unlisted_classes: bool
    ) -> tuple[Dataset, list[str]]:
        """Return one dataset in which every sample has an object list, and notes on omitted images.

        Args:
            sources: Each data source with its rows. Rows that are not selected still supply classes.
            detect_unlisted_classes: Also run the detector for COCO classes that no row lists.
        """
        label_rows: list[Row] = []

        def record_labels(rows: Iterable[Row]) -> Iterator[Row]:
            for row in add_pope_labels(rows, self.vocabulary):
                fields = {
                    "objects": row.get(*OBJECT_COLUMNS),
                    DATASET_CLASSES_COLUMN: row.get(DATASET_CLASSES_COLUMN),
                }
                label_rows.append(Row(fields, row.location))
                yield row

        image_rows: ImageRows = []
        notes: list[str] = []
        for source, rows in sources:
            source_rows, source_notes = self._resolve_answered_images(source, record_labels(rows))
            image_rows += source_rows
            notes += source_notes
        dataset = build_dataset(sources[0][0], image_rows, read_label_space(label_rows, self.vocabulary))
        dataset = apply_detections(dataset, self._read_saved_detections(dataset))
        unlabeled_rows = [
            row
            for (row, _), sample in zip(image_rows, dataset.samples, strict=True)
            if sample.objects is None
        ]
        if not self.open_images:
            if unlabeled_rows:
                raise unlabeled_rows[0].make_error(
                    f"there is no `objects` list. Add one, or give the {LABELS_FILE} that `eval` saved."
                )
        elif unlabeled_rows or detect_unlisted_classes or not any(s.objects for s in dataset.samples):
            dataset = label_objects(dataset, self.device)
        return dataset, notes

    def _resolve_answered_images(
        self, source: str | Path, rows: Iterable[Row]
    ) -> tuple[ImageRows, list[str]]:
        """Apply `resolve_images` to the rows whose image has an answer, and return a note on the others."""
        image_ids = self.answered_ids
        if image_ids is None:
            return self.resolve_images(source, rows, across_subdirectories=True), []
        unanswered_count = 0

        def filter_rows() -> Iterator[Row]:
            nonlocal unanswered_count
            for row in rows:
                reference = get_image_reference(row)
                if isinstance(reference, bytes) or normalize_image_id(reference) in image_ids:
                    yield row
                else:
                    unanswered_count += 1

        image_rows = self.resolve_images(source, filter_rows(), across_subdirectories=True)
        if not image_rows:
            raise InputError(
                f"No answer is about an image in data={source}. Give the data that the model was run on."
            )
        if unanswered_count and len({get_image_reference(row) for row, _ in image_rows}) != self.samples:
            return image_rows, [f"Left out for want of an answer: {format_count(unanswered_count, 'image')}."]
        return image_rows, []

    def _read_saved_detections(self, dataset: Dataset) -> dict[str, Detection]:
        """Return the detector's results in `saved_labels_path`, by image key."""
        if self.saved_labels_path is None:
            return {}
        rows = {row.get_text("image"): row for row in read_rows(self.saved_labels_path)}
        detections = {}
        for sample in dataset.samples:
            row = rows.get(sample.image_reference)
            if row and (sample.objects is None or row.find_column("detected_objects")):
                objects, detected, unsure = (
                    row.parse_labels(column) or frozenset()
                    for column in ("objects", "detected_objects", "unsure")
                )
                detections[sample.image.key] = Detection(objects | detected, unsure)
        return detections
