"""Rows from JSON, JSON Lines, CSV, TSV, spreadsheets, Parquet and Hub datasets."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cast_export.datasets import hub
from cast_export.datasets.rows import KNOWN_COLUMNS, Row, normalize_column_name
from cast_export.datasets.tables import SPREADSHEET_SUFFIXES, read_delimited_rows, read_spreadsheet_rows
from cast_export.datasets.text_files import open_text
from cast_export.errors import InputError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WHITESPACE = re.compile(r"[\s\ufeff]*")  # concatenated files keep their byte-order marks


def read_text(path: Path) -> str:
    """Return the text at `path`, decoded as UTF-8, UTF-16 or UTF-32 and without a byte-order mark."""
    with open_text(path) as file:
        return file.read()


def read_rows(data: str | Path) -> Iterator[Row]:
    """Return the rows of `data`: a file, read according to its suffix, or a Hub dataset."""
    path = Path(data)
    if hub.is_hub_dataset(data):
        return hub.read_rows(data)
    if not path.exists():
        raise InputError(f"{data} does not exist. Check the path.")
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        return _read_json_rows(path)
    if suffix in (".csv", ".tsv", ".tab", ".txt"):
        return read_delimited_rows(path)
    if suffix in SPREADSHEET_SUFFIXES:
        return read_spreadsheet_rows(path)
    if suffix == ".parquet":
        return _read_parquet_rows(path)
    raise InputError(
        f"Cannot detect the format of {data}. Give a .jsonl, .json, .csv, .tsv, .xlsx or .parquet file."
    )


def _read_json_rows(path: Path) -> Iterator[Row]:
    """Yield JSON or JSON Lines records, whatever the suffix: POPE's .json files are JSON Lines."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    end, counted_offset, line_number = 0, 0, 1
    while (start := _WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line_number += text.count("\n", counted_offset, start)
        counted_offset = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A truncated record is detected only at the start of the next one.
            error_line = line_number if error.colno == 1 and error.lineno == line_number + 1 else error.lineno
            raise InputError(
                f"{path}, line {error_line}: this is not valid JSON ({error.msg}). Correct it."
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(
                f"{path}, line {line_number}: cannot read this JSON ({error}). Correct it."
            ) from error
        if (records := _unwrap_records(value)) is None:
            yield Row(value, f"{path}, line {line_number}")
        else:
            yield from (
                Row(record, f"{path}, entry {entry_number}") for entry_number, record in enumerate(records, 1)
            )


def _unwrap_records(value: Any) -> list[Any] | None:
    """Return the array in `value`, bare or wrapped as in {"data": [...]}, or None if it has none."""
    if isinstance(value, dict) and KNOWN_COLUMNS.isdisjoint(map(normalize_column_name, value)):
        lists = [item for item in value.values() if isinstance(item, list)]
        return lists[0] if len(lists) == 1 else None
    return value if isinstance(value, list) else None


def _read_parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            records = (record for batch in file.iter_batches(64) for record in batch.to_pylist())
            if b"ClassLabel" in (file.schema_arrow.metadata or {}).get(b"huggingface", b""):
                from datasets import Features

                features = Features.from_arrow_schema(file.schema_arrow)
                records = (hub.decode_class_labels(record, features) for record in records)
            yield from (
                Row(record, f"{path}, row {row_number}") for row_number, record in enumerate(records, 1)
            )
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}. Write the file again.") from error
