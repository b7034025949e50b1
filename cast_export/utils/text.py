"""Markdown formatting that is also readable in a terminal."""

import re
from collections.abc import Sequence


def escape_markdown(text: object) -> str:
    """Return `text` on one line, with its Markdown syntax escaped."""
    return re.sub(r"([\\`*<>\[\]|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(text).split()))


def format_table(rows: Sequence[Sequence[str]], *, numeric: bool = True) -> str:
    """Return a Markdown table with padded columns.

    Args:
        rows: The header, then the body. Cells are Markdown, and are not escaped.
        numeric: Right-align every column after the first.
    """
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    right_aligned = [numeric and index > 0 for index in range(len(widths))]
    separator = [
        "-" * (width - 1) + (":" if is_right_aligned else "-")
        for width, is_right_aligned in zip(widths, right_aligned, strict=True)
    ]
    lines = [
        [
            cell.rjust(width) if is_right_aligned else cell.ljust(width)
            for cell, width, is_right_aligned in zip(row, widths, right_aligned, strict=True)
        ]
        for row in (rows[0], separator, *rows[1:])
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
