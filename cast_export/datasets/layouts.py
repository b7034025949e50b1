"""Convert published dataset layouts to rows of `image`, `question`, `objects` and `unsure`."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from cast_export.datasets import hub
from cast_export.datasets.cells import normalize_object_name, parse_serialized
from cast_export.datasets.columns import infer_object_list, is_annotation_row, merge_rows_by_image
from cast_export.datasets.formats.coco import load_coco_sections, read_coco_rows
from cast_export.datasets.formats.directories import METADATA_FILES, ONE_HOT_FILE, read_directory
from cast_export.datasets.formats.label_studio import is_label_studio_row, read_label_studio_rows
from cast_export.datasets.formats.splits import EVALUATION_SPLITS, parse_local_path, select_split
from cast_export.datasets.formats.yolo import YAML_SUFFIXES, read_yolo_config
from cast_export.datasets.readers import JSON_SUFFIXES, read_rows
from cast_export.datasets.rows import (
    CONVERSATION_COLUMNS,
    DATASET_CLASSES_COLUMN,
    IMAGE_COLUMNS,
    OBJECT_COLUMNS,
    Row,
)
from cast_export.datasets.shared_images import resolve_shared_images
from cast_export.datasets.vocabulary import Vocabulary
from cast_export.errors import InputError

logger = logging.getLogger(__name__)

_POPE_QUESTION = re.compile(r"is there (?:an? |any )?(.+?) in (?:the|this) \w+ ?\?")


def read_normalized_rows(
    data: str | Path, vocabulary: Vocabulary, default_splits: Sequence[str] = EVALUATION_SPLITS
) -> Iterator[Row]:
    """Return the rows of `data`, with a directory or an annotation format expanded to one row per image.

    Args:
        data: A data file, a directory or a Hub id. `PATH:SPLIT` selects a split.
        vocabulary: Extracts objects from COCO's reference captions.
        default_splits: The splits to prefer, if a local dataset has several and `data` names none.
    """
    path, split = parse_local_path(data)
    if path.is_file() and path.suffix.lower() in YAML_SUFFIXES:
        return select_split(read_yolo_config(path, path.parent), path, split, default_splits)
    if path.is_dir() and (_has_metadata_files(path) or not hub.is_hub_dataset(data)):
        rows_by_split = read_directory(path, partial(_read_file_rows, vocabulary=vocabulary))
        return select_split(rows_by_split, path, split, default_splits)
    return _read_file_rows(data, vocabulary)


def is_pope_row(row: Row) -> bool:
    """Return whether `row` is a labeled yes/no question without an object list."""
    label = row.get("label", "answer")
    return (
        label is not None
        and not row.find_column(*OBJECT_COLUMNS)
        and bool(row.find_column("label") or parse_queried_object(row))
    )


def parse_queried_object(row: Row) -> str | None:
    """Return the object name in the POPE question of `row`, or None for any other question."""
    match = _POPE_QUESTION.match(normalize_object_name(row.get_question() or ""))
    return match[1] if match else None


def derive_pope_labels(rows: Iterable[Row], vocabulary: Vocabulary) -> Iterator[Row]:
    """Yield `rows` with the object lists that their yes/no labels imply.

    Args:
        rows: POPE questions.
        vocabulary: Each of its classes that is not queried for an image is `unsure` for that image.
    """
    queries = [(row, row.get(*IMAGE_COLUMNS), parse_queried_object(row)) for row in rows]
    presence_by_image: defaultdict[str, dict[str, bool]] = defaultdict(dict)
    for row, image, name in queries:
        if name:
            presence_by_image[str(image)][name] = row.parse_boolean("label", "answer")
    vocabulary = vocabulary.with_labels(
        name for presence_by_name in presence_by_image.values() for name in presence_by_name
    )
    class_names = set(vocabulary.names)
    for row, image, _ in queries:
        presence_by_name = presence_by_image[str(image)]
        objects = [name for name, is_present in presence_by_name.items() if is_present]
        unsure = list(class_names - vocabulary.canonicalize_labels(presence_by_name))
        fields = {"question": row.get_question(), "objects": objects, "unsure": unsure}
        yield Row(fields | {"image": image}, row.location)


def _has_metadata_files(directory: Path) -> bool:
    return any(any(directory.glob(f"{prefix}{name}")) for prefix in ("", "*/") for name in METADATA_FILES)


def _read_file_rows(data: str | Path, vocabulary: Vocabulary) -> Iterator[Row]:
    """Return the normalized rows of a data file or a Hub dataset."""
    path = Path(data)
    if path.suffix.lower() in JSON_SUFFIXES and path.is_file() and (sections := load_coco_sections(path)):
        return read_coco_rows(path, sections, vocabulary)
    rows = resolve_shared_images(read_rows(data))
    first_row = next(rows, None)
    if first_row is None:
        raise InputError(f"{data} has no rows. Give a file with one row for each image.")
    rows = chain([first_row], rows)
    if is_label_studio_row(first_row):
        return read_label_studio_rows(rows)
    if path.name.lower() == ONE_HOT_FILE:
        return map(_decode_one_hot_row, rows)
    rows = map(infer_object_list, _select_conversation_images(rows, data))
    return merge_rows_by_image(rows) if path.is_file() and is_annotation_row(first_row) else rows


def _decode_one_hot_row(row: Row) -> Row:
    """Convert a row of Roboflow's multi-label export: the image, then a 0 or 1 for each class."""
    image_column, *classes = row.column_names
    objects = [name for name in classes if row.parse_boolean(name)]
    return Row(
        {"image": row.get(image_column), "objects": objects, DATASET_CLASSES_COLUMN: classes}, row.location
    )


def _select_conversation_images(rows: Iterable[Row], data: str | Path) -> Iterator[Row]:
    """Yield `rows`, each conversation with the image of its question.

    Training mixtures also have questions about no image or about several, which are skipped.
    """
    has_warned = False
    for row in rows:
        images = parse_serialized(row.get(*IMAGE_COLUMNS))
        is_conversation = row.find_column(*CONVERSATION_COLUMNS) or isinstance(row.get("prompt"), list)
        if not is_conversation or (
            images is not None and not (isinstance(images, list) and len(images) != 1)
        ):
            yield row
            continue
        turn_images = turn.images if (turn := row.find_user_turn()) else []
        if len(turn_images) == 1 and (image := images[0] if images else turn_images[0]):
            yield row.replace(image=image)
        elif not has_warned:
            logger.warning(
                f"{data}: conversations about no image or about several are skipped, "
                f"starting at {row.location}."
            )
            has_warned = True
