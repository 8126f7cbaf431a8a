"""Read an Excel workbook, a row at a time."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from endpoint_handlers.bulk.header import Cells, matching
from endpoint_handlers.bulk.number_formats import as_code
from endpoint_handlers.bulk.table import Reading, Table, from_grid, no_header
from endpoint_handlers.console import Failure


def _open(path: Path, *, results: bool) -> contextlib.closing[Any]:
    return contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=results))


def _cells(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs write wrong ones
    return iter(sheet.iter_rows())


def _is_formula(cell: Any) -> bool:
    return hasattr(cell, "ref") or (isinstance(cell, str) and cell.startswith("="))


def _rows(path: Path, sheet: Any, reading: Reading) -> Iterator[Cells]:
    """A formula gives its saved result, or itself where no spreadsheet has worked it out."""
    with contextlib.ExitStack() as stack:
        results = None  # opened at the first formula, as it doubles the reading
        for index, cells in enumerate(_cells(sheet)):
            values = [cell.value for cell in cells]
            if results is None and any(map(_is_formula, values)):
                book = stack.enter_context(_open(path, results=True))
                results = itertools.islice(_cells(book[sheet.title]), index, None)
            if results is not None:
                values = list(map(_result, values, next(results)))
            yield [_shown(*pair, reading) for pair in zip(values, cells, strict=False)]


def _result(formula: Any, saved: Any) -> Any:
    if saved.value is not None or saved.data_type == "str":  # the latter is an empty text
        return saved.value
    return getattr(formula, "text", None) if hasattr(formula, "ref") else formula


def _shown(value: Any, cell: Any, reading: Reading) -> Any:
    if isinstance(value, str):
        return (unescape(value) if "_x" in value else value).replace("\r\n", "\n")
    if type(value) in (int, float) and not reading.as_version_1:
        return as_code(value, cell.number_format) or value
    return value


def _read(path: Path, book: Any, reading: Reading, name: str | None) -> Table:
    titles = [sheet.title for sheet in book.worksheets]
    visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if not (chosen := matching(titles, name) if name else visible):
        raise Failure(f"{path} has no sheet {name!r}. It has {', '.join(map(repr, titles))}.")
    heads = {
        title: list(itertools.islice(_rows(path, book[title], reading), reading.head_rows))
        for title in chosen
    }
    headers = {title: reading.find_header(head) for title, head in heads.items()}
    found = {title: header for title, header in headers.items() if header is not None}
    if not found:
        raise no_header(path, reading, max(heads.values(), key=len))
    if len(found) > 1:
        sheets = ", ".join(map(repr, found))
        raise Failure(f"{path} has the column on the sheets {sheets}. Name one with --sheet.")
    ((title, header),) = found.items()
    reading.note_rows_above(path, heads[title], header)
    grid = itertools.islice(enumerate(_rows(path, book[title], reading), 1), header, None)
    return from_grid(path, grid, reading, separator=None)


def read_workbook(path: Path, reading: Reading, sheet: str | None) -> Table:
    try:
        # It warns of styles and features that it drops, and only values are wanted.
        with warnings.catch_warnings(action="ignore"), _open(path, results=False) as book:
            return _read(path, book, reading, sheet)
    except Failure:
        raise
    except Exception as error:
        raise Failure(
            f"{path} cannot be read as a workbook ({error}). Save it as .xlsx, with no password."
        ) from error
