"""Decode UTF-8, UTF-16 and UTF-32 text files, whole or as a stream."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from cast_export.errors import InputError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Yield the text at `path` without a byte-order mark. Read and decode errors raise `InputError`."""
    try:
        with path.open("rb") as binary_file:
            encoding = json.detect_encoding(binary_file.read(4))
        with path.open(encoding=encoding, newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        with path.open(encoding=encoding, errors="replace") as file:
            line_number = next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
        raise InputError(
            f"{path}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
