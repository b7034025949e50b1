"""Name and select the train, validation and test splits of a local dataset."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path, PurePath

from cast_export.datasets.rows import Row
from cast_export.errors import InputError

logger = logging.getLogger(__name__)

# Lazy rows by split name. The name is "" for images outside every split.
type RowsBySplit = Mapping[str, Iterable[Row]]

# Default splits, in order of preference. They are disjoint, so an evaluation uses no calibration image.
CALIBRATION_SPLITS = ("train", "")
EVALUATION_SPLITS = ("test", "validation")
ALL_SPLITS = ("all",)

_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)|(?P<validation>val|valid|validation|dev)|(?P<test>test(?:ing)?|eval))"
    r"[_-]?(?:\d*|set|data|images)",
    re.IGNORECASE,
)


def normalize_split_name(name: str) -> str | None:
    """Return "train", "validation" or "test" for a spelling of one, such as `valid`; else None."""
    match = _SPLIT_NAME.fullmatch(name)
    return match.lastgroup if match else None


def detect_split(relative_path: PurePath) -> str:
    """Return the split that the innermost directory of the file at `relative_path` names, or ""."""
    return next(filter(None, map(normalize_split_name, reversed(relative_path.parent.parts))), "")


def parse_local_path(data: str | Path) -> tuple[Path, str | None]:
    """Return (PATH, SPLIT) for `PATH:SPLIT` with an existing PATH, else (`data`, None)."""
    match = re.fullmatch(r"(.+):(\w+)", str(data))
    if match and not Path(data).exists() and Path(match[1]).exists():
        return Path(match[1]), match[2]
    return Path(data), None


def select_split(
    rows_by_split: RowsBySplit, path: Path, split: str | None, default_splits: Sequence[str]
) -> Iterator[Row]:
    """Return the rows of one split, or of all.

    Args:
        rows_by_split: The splits of the dataset.
        path: The dataset's location, for messages.
        split: The requested split, "all", or None for the first of `default_splits` that exists.
        default_splits: If none of them exists, all splits are read.
    """
    names = ", ".join(name or "(unnamed)" for name in rows_by_split)
    if split is None:
        split = next((name for name in default_splits if name in rows_by_split), "all")
        if split != "all" and len(rows_by_split) > 1:
            logger.warning(
                f"{path} has the splits {names}. Reading {split or '(unnamed)'}; "
                f"give {path}:SPLIT or {path}:all to read others."
            )
    if split == "all" or (split == "train" and set(rows_by_split) == {""}):  # as in the `datasets` library
        return chain.from_iterable(rows_by_split.values())
    if (name := normalize_split_name(split) or split) not in rows_by_split:
        raise InputError(
            f"{path} has no split named {split}. Its splits are {names}; omit `:{split}` or select one."
        )
    return iter(rows_by_split[name])
