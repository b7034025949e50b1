"""Interpret cell values: object names, placeholders, and lists that are serialized as text."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from typing import Any

_EMPTY_LIST_NAMES = frozenset({"none", "nothing", "no object", "no objects", "empty", "background", ""})
_MISSING_VALUE_NAMES = frozenset(
    {"n/a", "n.a", "na", "#n/a", "<na>", "nan", "null", "nil", "unknown", "unlabeled", "unlabelled"}
    | {"not applicable", "not available", "tbd"}
)
# Pascal VOC and Darknet write these COCO classes as one word.
_SPACED_NAMES = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv"}
_NAME_KEYS = ("category_name", "class_name", "category", "label", "name", "class", "names", "labels")


@lru_cache(4096)
def normalize_object_name(label: str) -> str:
    """Return `label` in NFKC lowercase, with single spaces and no trailing period."""
    name = " ".join(unicodedata.normalize("NFKC", label).lower().replace("_", " ").split()).rstrip(".")
    return _SPACED_NAMES.get(name, name)


@lru_cache(4096)
def is_missing_value(text: str) -> bool:
    """Return whether `text` stands for an empty cell, as `N/A`, `null` and `-` do."""
    name = normalize_object_name(text).strip("()")
    return name in _MISSING_VALUE_NAMES or re.fullmatch(r"[-–—?]+", name) is not None


def is_placeholder(text: str) -> bool:
    """Return whether `text` stands for an empty cell or, as `none` does, for an empty list."""
    return is_missing_value(text) or normalize_object_name(text).strip("()") in _EMPTY_LIST_NAMES


def parse_serialized(value: Any) -> Any:
    """Return the list or dict that the JSON or Python repr `value` encodes, or `value` if it is neither."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value)
    return value


def extract_names(value: Any) -> list[str] | None:
    """Return the names in delimited text, a list, or box records; None if `value` has anything else."""
    if isinstance(value, str) and "{" in value:
        value = parse_serialized(value)
        if isinstance(value, str):  # a PostgreSQL array
            value = None if ":" in value else value.strip("{}")
    if isinstance(value, dict):  # Hub detection datasets store parallel lists of boxes and names
        value = _get_record_name(value)
    if isinstance(value, str):
        value = _split_names(value)
    if not isinstance(value, (list, set)):
        return None
    names = [_get_record_name(item) if isinstance(item, dict) else item for item in value]
    if all(isinstance(name, str) and not re.fullmatch(r"-?\d[\d. ]*", name) for name in names):
        return names
    return None


def _get_record_name(record: dict[Any, Any]) -> Any:
    fields = {str(key).lower(): value for key, value in record.items()}
    return next((fields[key] for key in _NAME_KEYS if fields.get(key) is not None), None)


def _split_names(cell: str) -> list[str]:
    """Split a list that is serialized as JSON, a Python or NumPy repr (no commas), or delimited text."""
    unescaped = re.sub(r"\\u([0-9a-f]{4})", lambda escape: chr(int(escape[1], 16)), cell.strip("[]"))
    return [name.strip("\"'“”‘’ ") for name in re.split(r"[,;|\n，；、]|' '", unescaped)]  # noqa: RUF001
