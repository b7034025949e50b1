"""Rows from delimited text and from spreadsheets, which share their header rules."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from cast_export.datasets.rows import KNOWN_COLUMNS, Row, normalize_column_name, normalize_id
from cast_export.datasets.text_files import open_text
from cast_export.errors import InputError

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

logger = logging.getLogger(__name__)

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MAX_TITLE_LINE_COUNT = 30
_MAX_COLUMN_NAME_LENGTH = 100


def read_delimited_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a CSV or TSV file. One row is in memory at a time."""
    csv.field_size_limit(2**31 - 1)  # MMBench embeds base64 images in cells
    with open_text(path) as file:
        lines = re.split(r"\r\n|\r|\n", file.read(200_000))[:_MAX_TITLE_LINE_COUNT]
        header_index, delimiter = max(
            ((index, delimiter) for index in range(len(lines)) for delimiter in ",;\t|"),
            key=lambda candidate: _score_header(lines[candidate[0]].split(candidate[1])),
        )
        if not _count_known_columns(lines[header_index].split(delimiter)):
            raise _make_header_error(path, next(filter(str.strip, lines), ""))
        file.seek(0)
        reader = csv.reader(
            islice(file, header_index, None), delimiter=delimiter, skipinitialspace=True, strict=True
        )

        def locate_records() -> Iterator[tuple[str, list[str]]]:
            location = f"{path}, line {header_index + 1}"
            try:
                for cells in reader:
                    yield location, cells
                    location = f"{path}, line {header_index + reader.line_num + 1}"
            except csv.Error as error:
                raise InputError(f"{location}: {error}. Check the quotation marks there.") from error

        yield from _build_rows(locate_records(), f"Quote any text that contains {delimiter!r}.")


def read_spreadsheet_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of each visible sheet whose header has the most known columns. Cells become text."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    is_ods = path.suffix.lower() == ".ods"  # the library cannot read merged cells of this format
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            tables = {
                sheet.name: _read_cells(workbook.get_sheet_by_name(sheet.name, load_merged_cells=not is_ods))
                for sheet in workbook.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
            }
    except (CalamineError, OSError) as error:
        raise InputError(
            f"Cannot read {path} as a spreadsheet: {error}. Save it as .xlsx, without a password."
        ) from error
    headers = {
        name: max(table[:_MAX_TITLE_LINE_COUNT], key=_score_header) for name, table in tables.items() if table
    }
    known_count = max(map(_count_known_columns, headers.values()), default=0)
    if not known_count:
        raise _make_header_error(path, ",".join(next(iter(headers.values()), ())))
    for name, header in headers.items():
        if _count_known_columns(header) < known_count:
            logger.warning(f"{path}: sheet {name} is skipped, because it lacks columns that another has.")
            continue
        records = (
            (f"{path}, sheet {name}, row {number}", cells) for number, cells in enumerate(tables[name], 1)
        )
        yield from _build_rows(islice(records, tables[name].index(header), None), None)


def _read_cells(sheet: CalamineSheet) -> list[list[str]]:
    """Return the cells of `sheet` as text. A vertically merged cell has its value in each of its rows."""
    table = [
        [normalize_id(cell) if isinstance(cell, float) else str(cell) for cell in cells]
        for cells in sheet.to_python(skip_empty_area=False)
    ]
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges or ():
        for cells in table[first_row + 1 : last_row + 1]:
            cells[column : column + 1] = table[first_row][column : column + 1]
    return table


def _build_rows(records: Iterator[tuple[str, list[str]]], overflow_remedy: str | None) -> Iterator[Row]:
    """Yield a row for each record that is neither blank nor a repeated header.

    Args:
        records: (location, cells) of the header, then of the body.
        overflow_remedy: Ends the error for a cell beyond the last named column. None ignores such cells.
    """
    location, header = next(records)
    header = [cell.strip() for cell in header]
    names = [normalize_column_name(cell) for cell in header]
    if duplicate_columns := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{location}: two columns are named {duplicate_columns[0]}. Rename one.")
    column_count = max(index for index, name in enumerate(names) if name) + 1
    for location, cells in records:
        if overflow_remedy and any(cell.strip() for cell in cells[column_count:]):
            raise InputError(f"{location}: there are more cells than columns. {overflow_remedy}")
        is_header = all(
            len(cell) < _MAX_COLUMN_NAME_LENGTH and normalize_column_name(cell) == name
            for cell, name in zip(cells, names, strict=False)
        )
        fields = {
            column: cell for column, cell in zip(header, cells + [""] * len(header), strict=False) if column
        }
        if any(cell.strip() for cell in fields.values()) and not is_header:
            yield Row(fields, location)


def _count_known_columns(cells: Iterable[str]) -> int:
    names = {normalize_column_name(cell) for cell in cells if len(cell) < _MAX_COLUMN_NAME_LENGTH}
    return len(names & KNOWN_COLUMNS)


def _score_header(cells: Sequence[str]) -> tuple[int, int]:
    """Rank header candidates by known columns, then by width, so that title lines rank lower."""
    return _count_known_columns(cells), sum(1 for cell in cells if cell.strip())


def _make_header_error(path: Path, first_line: str) -> InputError:
    return InputError(
        f"{path} has no header row with a known column; found {first_line[:200]!r}. "
        "Start it with column names, such as image,question,objects."
    )
