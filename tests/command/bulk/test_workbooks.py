"""A workbook's cells are read as Excel shows them: formats, formulas, merges and escapes."""

import datetime
import json
import re
import zipfile

import openpyxl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from endpoint_handlers.tables.formats import read_table, write_table
from endpoint_handlers.tables.table import Reading
from support.bulk import workbook


def test_a_workbooks_codes_are_read_as_the_user_sees_them(run, toy):
    shown = {
        (123, "00000"): "00123",
        (1234567, "00000"): "1234567",
        (0, "000"): "000",
        (1234567, "00000\\-0000"): "00123-4567",
        (7, '"ID-"000;@'): "ID-007",
        (612345678, '0#" "##" "##" "##" "##'): "06 12 34 56 78",
        (123, "General"): 123,
        (1234, "#,##0"): 1234,
        (1234, "#\\ ##0"): 1234,
        (5, '0 "kg"'): 5,
        (0.25, "00%"): 0.25,
        (1.5, "000"): 1.5,
    }
    workbook("a.xlsx", S=[["id", "text"], *([cell, "good"] for cell in shown)])
    lines = run(toy, "a.xlsx", "--format", "jsonl").out.splitlines()
    assert [json.loads(line)["id"] for line in lines] == list(shown.values())


def test_a_workbook_keeps_its_types_and_gives_its_formulas_results(run, toy):
    day = datetime.datetime(2026, 5, 1)
    workbook("raw.xlsx", S=[["day", "text"], [day, 12], [None, "=A1"], [1.5, "=B9"]])
    with zipfile.ZipFile("raw.xlsx") as raw, zipfile.ZipFile("a.xlsx", "w") as saved:
        for name in raw.namelist():
            result = rb'<c r="B3" t="str"><f>A1</f><v>good</v></c>'
            saved.writestr(name, re.sub(rb'<c r="B3".*?</c>', result, raw.read(name)))
    run(toy, "a.xlsx", "--out", "b.xlsx")
    rows = list(openpyxl.load_workbook("b.xlsx").active.values)[1:]
    assert [row[:2] for row in rows] == [(day, 12), (None, "good"), (1.5, "=B9")]
    assert run(toy, "a.xlsx").rows[0]["day"] == "2026-05-01"


def merged_workbook(file, rows, *ranges):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in ranges:
        book.active.merge_cells(cells)
    book.save(file)
    return [list(row[1].values()) for row in read_table(file, Reading())]


def test_each_row_of_a_merged_cell_has_its_value(tmp_path):
    rows = [["firm", "text", "zip"], ["Acme", "a", 75], [None, "b"], [None, "c"], [None, "d"]]
    rows += [["Bolt", "shared"], ["Cog"]]
    assert merged_workbook(tmp_path / "a.xlsx", rows, "A2:A4", "C2:C3", "B6:B7") == [
        ["Acme", "a", 75],
        ["Acme", "b", 75],
        ["Acme", "c", None],
        [None, "d", None],
        ["Bolt", "shared", None],
        ["Cog", "shared", None],
    ]


def test_merged_titles_headers_and_tall_rows_add_no_texts(tmp_path):
    rows = [
        ["Text"],
        ["id", "text", "Place"],
        [None, None, "city"],
        [1, "a", "Rome"],
        [],
        ["Part 2"],
    ]
    ranges = ("A1:C1", "A2:A3", "B2:B3", "A4:A5", "B4:B5", "C4:C5", "A6:C6")
    assert merged_workbook(tmp_path / "a.xlsx", rows, *ranges) == [
        [None, None, "city"],
        [1, "a", "Rome"],
        ["Part 2", None, None],
    ]


@pytest.mark.parametrize("shared", [True, False], ids=["as Excel stores it", "inline"])
def test_text_that_looks_like_an_escape_is_kept(tmp_path, shared):
    stored = {
        "_x005F_x0041_": "_x0041_",
        "_x0041_": "_x0041_",
        "_x005F_x000D_": "_x000D_",
        "box005F_1": "box005F_1",
        "a_x000D_\nb_x0007_": "a\nb\a",
        "_xD83D__xDE00_": "😀",
    }
    workbook(tmp_path / "a.xlsx", S=[[text] for text in ("text", *stored)])
    if shared:
        share_strings(tmp_path / "a.xlsx")
    read = read_table(tmp_path / "a.xlsx", Reading())
    assert [text for _, _, text, _ in read] == list(stored.values())


def share_strings(file):
    """openpyxl writes each text in its cell, and Excel writes an index into one list."""
    with zipfile.ZipFile(file) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    strings, sheet = [], "xl/worksheets/sheet1.xml"

    def index(found):
        strings.append(f"<si>{found[1]}</si>")
        return f't="s"><v>{len(strings) - 1}</v>'

    parts[sheet] = re.sub('(?s)t="inlineStr"><is>(.*?)</is>', index, parts[sheet])
    assert strings
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_STRINGS}"/></Types>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", listed)
    parts["xl/sharedStrings.xml"] = f'<sst xmlns="{SHEET_MAIN_NS}">{"".join(strings)}</sst>'
    with zipfile.ZipFile(file, "w") as book:
        for name, content in parts.items():
            book.writestr(name, content)


@given(st.lists(st.sampled_from(["_", "x", "_x0041", "_x005F", "_x000D", "\a", "\ud800"])))
@example(["_x000D", "\a"])
def test_whatever_is_written_to_a_workbook_is_read_back(tmp_path_factory, pieces):
    file, text = tmp_path_factory.getbasetemp() / "written.xlsx", "".join(["a", *pieces])
    write_table(file, "xlsx", ["text"], [{"text": text}])
    assert [row[2] for row in read_table(file, Reading())] == [text]


def test_a_workbook_with_no_cells_is_called_empty(run, toy):
    workbook("a.xlsx", One=[], Two=[[None]])
    assert "a.xlsx is empty" in run(toy, "a.xlsx", status=1).err
