"""Convert the sample logs of lmms-eval to flat rows of a question, its reference and the model's answer."""

from collections.abc import Iterable, Mapping
from typing import Any

from cast_export.datasets.rows import Row, normalize_id

RESPONSE_COLUMN = "filtered_resps"
# Recent versions omit `doc`, but these per-sample metrics repeat some of its fields.
_METRIC_COLUMNS = (
    "pope_accuracy",
    "coco_cap_chair_s",
    "mme_perception_score",
    "mme_cognition_score",
    "submission",
    "aAcc",
)


def is_log_row(row: Row) -> bool:
    """Return whether `row` is a sample that lmms-eval logged."""
    return bool(row.find_column("doc_id") and row.find_column(RESPONSE_COLUMN, "resps"))


def get_document_index(row: Row) -> int:
    """Return the index, in its dataset split, of the question that the log `row` answers."""
    if not (text := normalize_id(row.require_text("doc_id"))).isdecimal():
        raise row.make_error(f"`doc_id` is {text!r}. Give the question's row index, counted from 0.")
    return int(text)


def flatten_log(rows: Iterable[Row]) -> list[Row]:
    """Return the log `rows` flattened and sorted by `doc_id`. A distributed run logs them out of order."""
    return sorted(map(_flatten_row, rows), key=get_document_index)


def _flatten_row(row: Row) -> Row:
    prompt = row.get("input")
    fields: dict[str, Any] = {
        "question": prompt if isinstance(prompt, str) else None,
        "answer": row.get("target"),
    }
    for column in (*_METRIC_COLUMNS, "doc"):
        if isinstance(document := row.get(column), Mapping):
            fields |= document
    document_row = Row(row.get("doc") or {}, row.location)
    fields["question"] = document_row.get_question() or fields["question"]
    if row.find_column("coco_cap_chair_s"):
        fields["objects"] = fields["answer"]
    response = row.get(RESPONSE_COLUMN if row.find_column(RESPONSE_COLUMN) else "resps")
    while isinstance(response, list) and len(response) == 1:
        response = response[0]
    if isinstance(response, list) and response:
        raise row.make_error(
            f"there are {len(response)} responses. Give the log of a `generate_until` task with one repeat."
        )
    return Row(fields | {"doc_id": row.get("doc_id"), RESPONSE_COLUMN: response or ""}, row.location)
