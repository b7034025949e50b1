"""Read COCO instances and captions, without holding the file's polygons and boxes in memory."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cast_export.datasets.image_lookup import normalize_image_id
from cast_export.datasets.readers import read_rows
from cast_export.datasets.rows import DATASET_CLASSES_COLUMN, Row, normalize_id
from cast_export.datasets.text_files import open_text
from cast_export.datasets.vocabulary import Vocabulary
from cast_export.errors import InputError

logger = logging.getLogger(__name__)

_FIELDS_BY_SECTION = {
    "images": ("id", "file_name"),
    "categories": ("id", "name", "supercategory"),
    "annotations": ("image_id", "category_id", "caption"),
}
_SECTION_BY_PREFIX = {f"{section}.item": section for section in _FIELDS_BY_SECTION}
_FIELD_BY_PREFIX = {
    f"{section}.item.{name}": name for section, names in _FIELDS_BY_SECTION.items() for name in names
}
_COUNTERPARTS = {"instances": "captions", "captions": "instances"}

type Sections = dict[str, list[Any]]


def load_coco_sections(path: Path) -> Sections | None:
    """Return the fields in `_FIELDS_BY_SECTION` of the JSON file at `path`, or None if it is not COCO."""
    import ijson

    try:
        sections = _stream_sections(path)
    except ijson.JSONError:  # `read_rows` accepts Python's NaN, and reports the line of a syntax error
        document = next(read_rows(path), Row({}, str(path)))
        sections = {
            name: document.get(name) or [] for name in _FIELDS_BY_SECTION if document.find_column(name)
        }
    images = sections.get("images")
    has_image_records = isinstance(images, list) and any(isinstance(image, dict) for image in images)
    return sections if has_image_records and "annotations" in sections else None


def read_coco_rows(path: Path, sections: Sections, vocabulary: Vocabulary) -> Iterator[Row]:
    """Yield one row per image. As in CHAIR and POPE, an object is present if an instance or a caption has it.

    Args:
        path: An instances or a captions file. Its counterpart in the same directory is read too.
        sections: The result of `load_coco_sections(path)`.
        vocabulary: Extracts objects from captions.
    """
    documents = [sections]
    counterpart = path.with_name(
        re.sub("instances|captions", lambda match: _COUNTERPARTS[match[0]], path.name)
    )
    if counterpart != path and counterpart.is_file():
        logger.info(f"Reading {counterpart.name} together with {path.name}.")
        documents.append(load_coco_sections(counterpart) or {})
    objects_by_image: defaultdict[str, set[str]] = defaultdict(set)
    classes: list[str] = []
    try:
        for document in documents:
            categories = document.get("categories", ())
            names = {normalize_id(category["id"]): category["name"] for category in categories}
            classes += _list_classes(categories)
            for annotation in document["annotations"]:
                objects = objects_by_image[normalize_image_id(str(annotation["image_id"]))]
                if "caption" in annotation:
                    objects.update(
                        mention.name for mention in vocabulary.find_mentions(annotation["caption"])
                    )
                else:
                    objects.add(names[normalize_id(annotation["category_id"])])
        images = [(image["file_name"], image["id"]) for image in sections["images"]]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a complete COCO file ({type(error).__name__}: {error}). Each image needs "
            "an id and a file_name, each category an id and a name, and each annotation an image_id with "
            "a caption or a category_id."
        ) from error
    for document in documents:
        document.clear()  # frees the annotations before the rows are allocated
    is_labeled = bool(objects_by_image)
    if not is_labeled:
        logger.warning(f"{path} has no annotations, so its images have no object lists.")
    for index, (file_name, image_id) in enumerate(images):
        fields = {"image": file_name}
        if is_labeled:
            fields["objects"] = list(objects_by_image[normalize_image_id(str(image_id))])
            if index == 0:
                fields[DATASET_CLASSES_COLUMN] = classes
        yield Row(fields, f"{path}, image {image_id}")


def _stream_sections(path: Path) -> Sections:
    """Parse the file's first JSON value incrementally. Return {} unless it is an object."""
    import ijson

    sections: Sections = {}
    record: dict[str, Any] = {}
    with open_text(path) as file:
        utf8_stream = SimpleNamespace(read=lambda size: file.read(size).encode())
        for prefix, event, value in ijson.parse(utf8_stream, use_float=True):
            if prefix in _FIELD_BY_PREFIX:
                record[_FIELD_BY_PREFIX[prefix]] = value
            elif event == "start_map" and prefix in _SECTION_BY_PREFIX:
                sections[_SECTION_BY_PREFIX[prefix]].append(record := {})
            elif not prefix:
                if event not in ("start_map", "map_key"):
                    break
                if value in _FIELDS_BY_SECTION:
                    sections[value] = []
    return sections


def _list_classes(categories: Iterable[dict[str, Any]]) -> list[str]:
    """Return the category names, without numbers and without the root category that Roboflow adds."""
    parents = {category.get("supercategory") for category in categories}
    return [
        name
        for category in categories
        if not (name := str(category["name"])).isdigit()
        and not (name in parents and category.get("supercategory") == "none")
    ]
