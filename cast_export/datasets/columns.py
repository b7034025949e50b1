"""Interpret columns whose meaning depends on their values: `label`, `category`, `text` and the like."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from cast_export.datasets.cells import extract_names, is_placeholder, normalize_object_name
from cast_export.datasets.image_lookup import get_image_reference
from cast_export.datasets.rows import (
    BOOLEAN_VALUES,
    CONVERSATION_COLUMNS,
    ID_COLUMNS,
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    OBJECT_COLUMNS,
    QUESTION_COLUMNS,
    Row,
    normalize_column_name,
    normalize_id,
)

logger = logging.getLogger(__name__)

_RECOGNIZED_COLUMNS = {
    normalize_column_name(column)
    for columns in (IMAGE_COLUMNS, QUESTION_COLUMNS, CONVERSATION_COLUMNS, ID_COLUMNS, OBJECT_COLUMNS)
    for column in (*columns, "unsure", "photograph")
}
_QUESTION_TYPE_COLUMNS = ("category", "category_name")  # beside a question, these classify the question
_QUESTION_ROW_COLUMNS = ("question_id", "answer", *{*QUESTION_COLUMNS} - {"text"}, *CONVERSATION_COLUMNS)
_MAX_NAME_WORD_COUNT = 5  # longer text is a sentence
_QUESTION_MARK = re.compile("[?\uff1f\u061f]")
_INDEFINITE_ARTICLE = re.compile(r"an? ", re.IGNORECASE)
_REQUEST_WORD = re.compile(
    r"(what|which|who|whose|where|when|why|how|is|are|do|does|can|could|please|describe|tell|explain|list"
    r"|count|name|identify|give|write|provide|analy[sz]e|summari[sz]e|compare|find|read|transcribe)\s",
    re.IGNORECASE,
)


def infer_object_list(row: Row) -> Row:
    """Return `row` with `objects` copied from the first column of `LABEL_COLUMNS` that contains names."""
    if row.find_column(*OBJECT_COLUMNS) or not row.find_column(*LABEL_COLUMNS):
        return row
    if row.find_column(*QUESTION_COLUMNS) and _is_answer(row.get("label")):
        return row
    has_question = row.find_column(*_QUESTION_ROW_COLUMNS) or _QUESTION_MARK.search(str(row.get("text")))
    for column in LABEL_COLUMNS:
        value = row.get(column)
        if value is None or _is_answer(value) or (has_question and column in _QUESTION_TYPE_COLUMNS):
            continue
        names = extract_names(value)
        if names is not None and all(len(name.split()) <= _MAX_NAME_WORD_COUNT for name in names):
            return row.replace(objects=value)
    return row


def is_annotation_row(row: Row) -> bool:
    """Return whether `row` names an image and a label, as in a table with one row for each box or tag."""
    return bool(
        row.find_column(*LABEL_COLUMNS)
        and not row.find_column(*OBJECT_COLUMNS, *QUESTION_COLUMNS, *CONVERSATION_COLUMNS)
        and row.get(*IMAGE_COLUMNS) is not None
        and isinstance(get_image_reference(row), str)  # embedded images are not held in memory
    )


def merge_rows_by_image(rows: Iterable[Row]) -> Iterator[Row]:
    """Return the first of `rows` for each image, with the objects of all of them."""
    row_by_image: dict[str, Row] = {}
    for row in rows:
        image = str(row.get(*IMAGE_COLUMNS))
        previous = row_by_image.setdefault(image, row)
        if previous is not row and (labels := row.parse_labels("objects")) is not None:
            objects = sorted(labels.union(previous.parse_labels("objects") or ()))
            row_by_image[image] = previous.replace(objects=objects)
    return iter(row_by_image.values())


def warn_about_unread_labels(rows: Sequence[Row], data_name: str) -> None:
    """Log the columns of `rows` that may contain labels, and are not read as object lists."""
    unread_rows: dict[str, Row] = {}
    for row in rows:
        for column in LABEL_COLUMNS:
            if (value := row.get(column)) is not None and not _is_listed(value, row):
                unread_rows.setdefault(column, row)
    for column, row in unread_rows.items():
        logger.warning(
            f"{row.location}: `{column}` is {row.get(column)!r:.60} and is not read as an object list. "
            "To use it, put its object names in the `objects` column."
        )
    if all(row.get(*OBJECT_COLUMNS) is None for row in rows):
        columns = dict.fromkeys(chain.from_iterable(row.column_names for row in rows))
        if not _RECOGNIZED_COLUMNS.issuperset(map(normalize_column_name, columns)):
            logger.warning(
                f"{data_name} has no object lists, so the detector supplies any that are needed. Its columns "
                f"are {', '.join(columns)}. If one of them lists objects, rename it to `objects`."
            )


def get_sample_question(row: Row, *, is_image_dataset: bool) -> str | None:
    """Return the question of `row`, or None if it has a placeholder or a caption instead.

    Args:
        row: A row of a dataset, not of a benchmark's question file.
        is_image_dataset: The row is from image directory metadata or the `datasets` library, where `text`
            is a caption by convention.
    """
    question = row.get_question()
    if question is None or is_placeholder(question):
        return None
    if _QUESTION_MARK.search(question) or row.get("question", "question_id", "answer") is not None:
        return question
    is_image_dataset = is_image_dataset or row.find_column("file_name") is not None
    has_article = _INDEFINITE_ARTICLE.match(question) is not None
    if question == row.get_text("text"):
        is_caption = has_article or (is_image_dataset and not _REQUEST_WORD.match(question))
    else:  # the prompt of an image generator
        is_caption = has_article and is_image_dataset and question == row.get("prompt")
    return None if is_caption else question


def _is_listed(value: object, row: Row) -> bool:
    """Return whether `value` consists of placeholders and of names in the object list of `row`."""
    names, objects = extract_names(value), row.parse_labels(*OBJECT_COLUMNS) or ()
    return names is not None and all(
        is_placeholder(name) or normalize_object_name(name) in objects for name in names
    )


def _is_answer(value: object) -> bool:
    """Return whether `value` is yes, no or the letter of a choice."""
    text = normalize_id(value).lower().rstrip(".")
    return text in BOOLEAN_VALUES or re.fullmatch("[a-z]", text) is not None
