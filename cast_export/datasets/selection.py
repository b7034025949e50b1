"""Select the `samples` rows of a dataset evenly across image subdirectories."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain, islice, zip_longest
from pathlib import PurePosixPath

from cast_export.datasets.rows import IMAGE_COLUMNS, Row


def get_subdirectory(row: Row) -> str:
    """Return the directory part of the row's image name, or "" for an embedded image."""
    reference = row.get(*IMAGE_COLUMNS)
    if isinstance(reference, list) and reference:
        reference = reference[0]
    if isinstance(reference, dict):
        reference = reference.get("path")
    if not isinstance(reference, str) or "." not in reference:  # base64 contains slashes, but no dot
        return ""
    return str(PurePosixPath(reference.replace("\\", "/")).parent)


def select_round_robin(group_keys: Sequence[Hashable], count: int | None) -> list[int]:
    """Return row indices in ascending order, taking one from each group in turn.

    Args:
        group_keys: The group of each row.
        count: Maximum number of indices; None selects all.
    """
    indices_by_group: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, group_key in enumerate(group_keys):
        indices_by_group[group_key].append(index)
    interleaved = chain.from_iterable(zip_longest(*indices_by_group.values()))
    return sorted(islice((index for index in interleaved if index is not None), count))
