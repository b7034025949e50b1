"""Load a `Dataset` from the `data` argument."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from cast_export.datasets import hub
from cast_export.datasets.builtin import make_builtin_dataset
from cast_export.datasets.columns import get_sample_question, warn_about_unread_labels
from cast_export.datasets.formats.splits import CALIBRATION_SPLITS, parse_local_path
from cast_export.datasets.image_lookup import ImageFinder, get_image_reference
from cast_export.datasets.layouts import (
    derive_pope_labels,
    is_pope_row,
    parse_queried_object,
    read_normalized_rows,
)
from cast_export.datasets.rows import DATASET_CLASSES_COLUMN, OBJECT_COLUMNS, Row
from cast_export.datasets.samples import Dataset, LabelSpace, Sample
from cast_export.datasets.selection import get_subdirectory, select_round_robin
from cast_export.datasets.vocabulary import Vocabulary
from cast_export.dialogue import ImageSource
from cast_export.errors import InputError

logger = logging.getLogger(__name__)


def read_dataset(
    data: str | Path | None,
    images: str | Path | None = None,
    samples: int | None = None,
    seed: int = 0,
    synonyms: str | Path | None = None,
) -> Dataset:
    """Read a dataset, and check that each of its images can be decoded.

    Args:
        data: A data file, a directory or a Hub id; None for the built-in dataset.
        images: Directory that image names are relative to; None for the directory of `data`.
        samples: Number of rows, taken from each image subdirectory in turn; None for all.
        seed: Seed of the built-in dataset.
        synonyms: A file that extends the built-in vocabulary.
    """
    if samples is not None and samples < 1:
        raise InputError(f"samples={samples} is less than 1. Give a row count of 1 or more.")
    vocabulary = Vocabulary.from_file(synonyms)
    if data is None:
        return make_builtin_dataset(samples, seed, vocabulary)
    finder = ImageFinder([get_data_directory(data) if images is None else Path(images)])
    remaining_rows = iter(
        add_pope_labels(read_normalized_rows(data, vocabulary, CALIBRATION_SPLITS), vocabulary)
    )
    rows = list(islice(remaining_rows, samples))
    # Rows beyond `samples` supply classes and subdirectories, unless they are remote or embed images.
    if rows and parse_local_path(data)[0].exists() and isinstance(get_image_reference(rows[0]), str):
        try:
            rows.extend(remaining_rows)
        except InputError as error:
            logger.warning(f"{error} Only the {len(rows):,} rows before it are sampled.")
    selected_rows = [rows[index] for index in select_round_robin(list(map(get_subdirectory, rows)), samples)]
    row_images = [(row, finder.find_image(get_image_reference(row), row)) for row in selected_rows]
    dataset = build_dataset(data, row_images, read_label_space(rows, vocabulary))
    finder.check_decodable()
    return dataset


def read_label_space(rows: Sequence[Row], vocabulary: Vocabulary) -> LabelSpace:
    """Collect the classes of a dataset.

    Args:
        rows: All of its rows. A malformed object list is skipped here, and raises if its row is used.
        vocabulary: Vocabulary to extend with unknown labels.
    """
    label_sets = []
    declared_classes: set[str] = set()
    for row in rows:
        declared_classes.update(row.parse_labels(DATASET_CLASSES_COLUMN) or ())
        with suppress(InputError):
            label_sets.append(row.parse_labels(*OBJECT_COLUMNS) or ())
    return LabelSpace.from_labels(label_sets, vocabulary, declared_classes)


def add_pope_labels(rows: Iterable[Row], vocabulary: Vocabulary) -> Iterable[Row]:
    """Return `derive_pope_labels(rows, vocabulary)` for POPE questions, and other `rows` unchanged."""
    remaining_rows = iter(rows)
    first_rows = list(islice(remaining_rows, 1))
    if first_rows and is_pope_row(first_rows[0]) and parse_queried_object(first_rows[0]):
        return derive_pope_labels(chain(first_rows, remaining_rows), vocabulary)
    return chain(first_rows, remaining_rows)


def build_dataset(
    data: str | Path, row_images: Sequence[tuple[Row, ImageSource]], label_space: LabelSpace
) -> Dataset:
    """Build a dataset with one sample per row.

    Args:
        data: The path or Hub id that names the dataset.
        row_images: Each selected row with its image.
        label_space: Classes of the whole dataset, including the rows that are not selected.
    """
    samples = []
    path = Path(data)
    is_image_dataset = not path.is_file() or path.stem == "metadata" or path.suffix == ".parquet"
    group_by_key: dict[str, str] = {}  # an image that appears twice stays in its first group
    for row, image in row_images:
        reference = get_image_reference(row)
        sample = Sample(
            image,
            get_sample_question(row, is_image_dataset=is_image_dataset),
            row.parse_labels(*OBJECT_COLUMNS),
            row.parse_labels("unsure") or frozenset(),
            group_by_key.setdefault(image.key, row.get_text("photograph") or image.key),
            row.parse_labels("detected_objects"),
            reference if isinstance(reference, str) else image.name,
        )
        samples.append(sample.canonicalize_labels(label_space.vocabulary))
    if not samples:
        raise InputError(f"data={data} has no rows with an image. Give data with an `image` column.")
    rows = [row for row, _ in row_images]
    warn_about_unread_labels(rows, get_dataset_name(data))
    if ignored_rows := [
        row
        for row, sample in zip(rows, samples, strict=True)
        if sample.question is None and row.get_question()
    ]:
        logger.warning(
            f"{len(ignored_rows)} rows have a caption or a placeholder, which is not used as a question, "
            f"starting at {ignored_rows[0].location}. To use such text, put it in a `question` column."
        )
    has_labels = any(sample.objects is not None for sample in samples)
    label_source = "supplied with the data" if has_labels else "none"
    if any(sample.detected is not None for sample in samples):
        label_source += ", partly model-labelled"
    return Dataset(get_dataset_name(data), tuple(samples), label_source, label_space)


def get_data_directory(data: str | Path) -> Path:
    """Return `data` if it is a directory, else its parent."""
    path, _ = parse_local_path(data)
    return path if path.is_dir() else path.parent


def get_dataset_name(data: str | Path) -> str:
    """Return the name of `data` for a model card: a Hub id, or the last component of a path."""
    is_hub_id = hub.is_hub_dataset(data) and not Path(data).parent.exists()
    return str(data) if is_hub_id else Path(data).resolve().name
