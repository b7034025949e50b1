"""Spreadsheets and delimited text give the same rows."""

import base64
import random

import pytest
from openpyxl import Workbook

from cast_export.datasets.readers import read_rows
from cast_export.errors import InputError

TABLE = [["index", "Image", "objects"], [1, "a.png", "cat, dog"], [2, 42, None]]
EXPECTED = [("1", "a.png", "cat, dog"), ("2", "42", None)]


def build_workbook(**tables):
    workbook = Workbook()
    for name, table in tables.items():
        sheet = workbook.create_sheet(name)
        for cells in table:
            sheet.append(cells)
    return workbook


def read_workbook(workbook, directory):
    workbook.save(directory / "data.XLSX")
    rows = read_rows(directory / "data.XLSX")
    return [(row.get("index"), row.get("image"), row.get("objects")) for row in rows]


@pytest.mark.parametrize(
    "tables",
    [
        {"data": TABLE},
        {"data": [["Images"], [], *([None, *cells] for cells in TABLE), [], [None] * 6 + ["a note"]]},
        {"readme": [["Labels"], ["One row per image"]], "data": TABLE},
        {"first": TABLE[:2], "second": TABLE[::2]},
        {"data": [*TABLE[:2], TABLE[0], [2.0, 42.0, "#N/A"]]},
    ],
)
def test_spreadsheet_variants_give_same_rows(tmp_path, tables):
    assert read_workbook(build_workbook(**tables), tmp_path) == EXPECTED


def test_spreadsheet_hidden_sheet_is_ignored(tmp_path):
    workbook = build_workbook(old=TABLE, data=TABLE)
    workbook["old"].sheet_state = "hidden"
    assert read_workbook(workbook, tmp_path) == EXPECTED


def test_spreadsheet_merged_cell_applies_to_each_row(tmp_path):
    workbook = build_workbook(data=[TABLE[0], [1, "a.png", "cat"], [2, None, "dog"]])
    workbook["data"].merge_cells("B2:B3")
    assert read_workbook(workbook, tmp_path) == [("1", "a.png", "cat"), ("2", "a.png", "dog")]


def test_spreadsheet_unknown_header_is_named(tmp_path):
    with pytest.raises(InputError, match="Bild,Objekte"):
        read_workbook(build_workbook(data=[["Bild", "Objekte"], ["a.png", "cat"]]), tmp_path)


def test_tsv_cell_of_several_megabytes_is_read(tmp_path):
    cell = base64.b64encode(random.Random(0).randbytes(6_000_000)).decode()
    (tmp_path / "data.tsv").write_text(f'index\timage\tquestion\n1\t{cell}\t"Why,\nthen?"\n2\t1\tHow?\n')
    rows = list(read_rows(tmp_path / "data.tsv"))
    assert [(row.get("image"), row.get("question")) for row in rows] == [(cell, "Why,\nthen?"), ("1", "How?")]
    assert rows[1].location.endswith("line 4")
