"""Resolve VLMEvalKit's image cells, in which a row's `index` stands for the image that this row embeds."""

import re
from collections.abc import Iterable, Iterator

from cast_export.datasets.rows import Row, normalize_id

_MAX_INDEX_LENGTH = 64  # VLMEvalKit reads a longer cell as base64
_SINGLETON_LIST = re.compile(r"""\[\s*["']([^"']+)["']\s*\]""")


def resolve_shared_images(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield `rows`, with each `image` cell that holds another row's `index` replaced by that row's image."""
    remaining_rows = iter(rows)
    images: dict[str, str] = {}  # by index
    for row in remaining_rows:
        cell = _register_image(row, images)
        if cell and not _is_image(cell) and cell not in images:  # it may refer to a later row
            cells = [(row, cell), *((later, _register_image(later, images)) for later in remaining_rows)]
            has_embedded_images = any("." not in image for image in images.values())
            for buffered_row, buffered_cell in cells:
                if has_embedded_images and buffered_cell.isdigit() and buffered_cell not in images:
                    raise buffered_row.make_error(
                        f"`image` refers to the row with index {buffered_cell}, which is missing or has no "
                        "image. Keep that row, or copy its image into this one."
                    )
                yield _replace_image(buffered_row, buffered_cell, images)
        else:
            yield _replace_image(row, cell, images)


def _register_image(row: Row, images: dict[str, str]) -> str:
    """Return the `image` cell, or "" without an `index`. A cell that is an image is added to `images`."""
    index, value = row.get("index"), row.get("image")
    if index is None or not isinstance(value, str | int | float):
        return ""
    cell = normalize_id(value)
    if match := _SINGLETON_LIST.fullmatch(cell):
        cell = match[1]
    if _is_image(cell):
        images[normalize_id(index)] = cell
    return cell


def _replace_image(row: Row, cell: str, images: dict[str, str]) -> Row:
    return row.replace(image=images.get(cell, cell)) if cell else row


def _is_image(cell: str) -> bool:
    """Return whether `cell` is base64 or a file name."""
    return len(cell) > _MAX_INDEX_LENGTH or "." in cell
