"""Excel workbooks, a row at a time."""

import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.escape import unescape

from endpoint_handlers.bulk.header import HEAD_ROWS, Cells, find_header, matching
from endpoint_handlers.bulk.table import Table, from_grid, no_header
from endpoint_handlers.console import Failure

_LONGEST_CELL = 32_767
_EXACT_INTEGERS = 10**15
_NEEDS_ESCAPE = re.compile("[\0-\b\v\f\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _open(path: Path, *, results: bool) -> contextlib.closing[Any]:
    return contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=results))


def _cells(sheet: Any, *, values: bool = True) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs write wrong ones
    return iter(sheet.iter_rows(values_only=values))


def _is_formula(cell: Any) -> bool:
    return hasattr(cell, "ref") or (isinstance(cell, str) and cell.startswith("="))


def _rows(path: Path, sheet: Any) -> Iterator[Cells]:
    """A formula gives its saved result, or itself where no spreadsheet has worked it out."""
    with contextlib.ExitStack() as stack:
        results = None  # opened at the first formula, as it doubles the reading
        for index, cells in enumerate(_cells(sheet)):
            if results is None and any(map(_is_formula, cells)):
                book = stack.enter_context(_open(path, results=True))
                results = itertools.islice(_cells(book[sheet.title], values=False), index, None)
            if results is not None:
                cells = list(map(_result, cells, next(results)))
            yield [_text(cell) if isinstance(cell, str) else cell for cell in cells]


def _result(formula: Any, saved: Any) -> Any:
    if saved.value is not None or saved.data_type == "str":  # the latter is an empty text
        return saved.value
    return getattr(formula, "text", None) if hasattr(formula, "ref") else formula


def _text(cell: str) -> str:
    return (unescape(cell) if "_x" in cell else cell).replace("\r\n", "\n")


def _read(path: Path, book: Any, column: str | None, name: str | None) -> Table:
    titles = [sheet.title for sheet in book.worksheets]
    visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if not (chosen := matching(titles, name) if name else visible):
        raise Failure(f"{path} has no sheet {name!r}. It has {', '.join(map(repr, titles))}.")
    heads = {title: list(itertools.islice(_rows(path, book[title]), HEAD_ROWS)) for title in chosen}
    headers = {title: find_header(head, column) for title, head in heads.items()}
    found = {title: header for title, header in headers.items() if header is not None}
    if not found:
        raise no_header(path, column, max(heads.values(), key=len))
    if len(found) > 1:
        sheets = ", ".join(map(repr, found))
        raise Failure(f"{path} has the column on the sheets {sheets}. Name one with --sheet.")
    ((title, header),) = found.items()
    grid = itertools.islice(enumerate(_rows(path, book[title]), 1), header, None)
    return from_grid(path, grid, column, separator=None)


def read_workbook(path: Path, column: str | None, sheet: str | None) -> Table:
    try:
        # It warns of styles and features that it drops, and only values are wanted.
        with warnings.catch_warnings(action="ignore"), _open(path, results=False) as book:
            return _read(path, book, column, sheet)
    except Failure:
        raise
    except Exception as error:
        raise Failure(
            f"{path} cannot be read as a workbook ({error}). Save it as .xlsx, with no password."
        ) from error


def _cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, dict | list) or (type(value) is int and abs(value) >= _EXACT_INTEGERS):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    value = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
    if len(value) > _LONGEST_CELL:
        raise Failure(
            f"A cell has {len(value):,} characters, and Excel holds {_LONGEST_CELL:,}. Use another "
            "format. To keep the work done, rename the .resume file after the new output."
        )
    cell = WriteOnlyCell(sheet, value or None)
    cell.data_type = "s"  # or "=..." would be a formula
    return cell


def write_workbook(stream: BinaryIO, rows: Iterable[Sequence[Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("results")
    sheet.freeze_panes = "A2"
    try:
        for row in rows:
            sheet.append([_cell(sheet, value) for value in row])
    finally:
        book.save(stream)  # also removes the sheet's temporary file
