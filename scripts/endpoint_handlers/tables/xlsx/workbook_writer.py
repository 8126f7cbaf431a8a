"""Write an Excel workbook, a row at a time. What passes Excel's limits goes on further sheets."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter

from endpoint_handlers.console import warn
from endpoint_handlers.tables.cells import EXCEL_CELL, to_json

_EXCEL_ROWS = 1_048_575  # below a header
_EXACT_INTEGERS = 10**15
_NOT_IN_XML = "\0-\b\v\f\x0e-\x1f\ud800-\udfff\ufffe\uffff"
# An underscore is escaped too if Excel would take it for the start of an escape such as _x0041_.
_NEEDS_ESCAPE = re.compile(f"[{_NOT_IN_XML}]|_(?=x[0-9A-Fa-f]{{4}}[_{_NOT_IN_XML}])")
_OVERFLOW = "long cells"
_PART = 32_000  # characters of a long cell in each row of that sheet
_PREVIEW = 4000  # escaping can make a text seven times as long


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _fits(text: str) -> bool:
    # Excel counts an emoji as two characters.
    return len(text) <= _PREVIEW or len(_escaped(text).encode("utf-16-le")) <= 2 * EXCEL_CELL


def _parts(text: str, size: int = _PART) -> Iterator[str]:
    for start in range(0, len(text), size):
        part = text[start : start + size]
        yield from [part] if _fits(part) else _parts(part, size // 2)


def _plain(value: Any) -> Any:
    if isinstance(value, dict | list) or (type(value) is int and abs(value) >= _EXACT_INTEGERS):
        return to_json(value)
    return value


class _Sheets:
    """A sheet, and more like it once it is full."""

    def __init__(self, book: Any, title: str, header: Sequence[Any]) -> None:
        self._book, self._title, self._header = book, title, header
        self._count = 0
        self._begin(title)

    def _begin(self, title: str) -> None:
        self._sheet = self._book.create_sheet(title)
        self._sheet.freeze_panes = "A2"
        self._sheet.append(list(map(self._cell, self._header)))

    def _cell(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(self._sheet, _escaped(value) or None)
        cell.data_type = "s"  # or "=..." would be a formula
        return cell

    def next_place(self) -> tuple[str, int]:
        """The sheet and the row that `append` will write."""
        full, rows = divmod(self._count, _EXCEL_ROWS)
        return f"{self._title} {full + 1}" if full else self._title, rows + 2

    def append(self, values: Iterable[Any]) -> None:
        if (title := self.next_place()[0]) != self._sheet.title:
            warn(f"A sheet holds {_EXCEL_ROWS:,} rows, so they go on in the sheet {title!r}.")
            self._begin(title)
        self._sheet.append(list(map(self._cell, values)))
        self._count += 1


class _LongCells:
    """Keeps each text that is too long for a cell, in parts."""

    def __init__(self, book: Any) -> None:
        self._book = book
        self._sheets: _Sheets | None = None
        self._last: dict[int, tuple[str, str]] = {}  # an advert is repeated beside each sentence

    def keep(self, text: str, sheet: str, row: int, column: int) -> str:
        """Store the text, and give the end of a sentence that says where it is."""
        if self._last.get(column, ("",))[0] != text:
            if self._sheets is None:
                warn(f"Cells that are too long for Excel are whole on the sheet {_OVERFLOW!r}.")
                self._sheets = _Sheets(self._book, _OVERFLOW, ("sheet", "cell", "part", "content"))
            title, first = self._sheets.next_place()
            for number, part in enumerate(_parts(text), 1):
                self._sheets.append((sheet, f"{get_column_letter(column)}{row}", number, part))
            cause = f"has {len(text):,} characters, and Excel holds {EXCEL_CELL:,}"
            self._last[column] = (
                text,
                f"{cause}. It is whole on the sheet {title!r}, from row {first}",
            )
        return self._last[column][1]


def write_workbook(stream: BinaryIO, grid: Iterable[Sequence[Any]]) -> None:
    """The first row is the header, and the last column is for errors."""
    book, rows = openpyxl.Workbook(write_only=True), iter(grid)
    header = next(rows)
    results, long_cells = _Sheets(book, "results", header), _LongCells(book)
    try:
        for row in rows:
            values, remarks = list(map(_plain, row)), []
            for index, value in enumerate(values):
                if isinstance(value, str) and not _fits(value):
                    remark = long_cells.keep(value, *results.next_place(), index + 1)
                    values[index] = f"{value[:_PREVIEW]} […] This cell {remark}."
                    remarks.append(f"The cell {header[index]!r} {remark}")
            if remarks:
                values[-1] = ". ".join(filter(None, [values[-1], *remarks]))
            results.append(values)
    finally:
        book.save(stream)  # also removes the sheets' temporary files
