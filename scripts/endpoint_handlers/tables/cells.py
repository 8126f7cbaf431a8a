"""Rows as CSV, TSV, JSON Lines or a workbook."""

import codecs
import csv
import datetime
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from endpoint_handlers.console import warn
from endpoint_handlers.outputs import writing

TABLE_FORMATS = ("csv", "tsv", "jsonl", "xlsx")

EXCEL_CELL = 32_767  # characters

_FORMULA = re.compile(r"\s*(?![+-]\d[\d.,]*(?:[eE][+-]?\d+)?%?\s*$)[=+@-]")
_PLAIN = (float, int, type(None))


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value)


to_json = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run it, quoted or not.
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, _PLAIN):
        return value
    return to_json(value) if isinstance(value, dict | list) else _as_text(value)


@dataclass(frozen=True)
class ExcelCsv:
    """Where numbers have a decimal comma, Excel expects semicolons between the cells."""

    decimal_comma: bool

    def cell(self, value: Any) -> Any:
        if self.decimal_comma and isinstance(value, float):
            return str(value).replace(".", ",")
        return _csv_cell(value)

    def write(self, stream: BinaryIO, grid: Iterable[Sequence[Any]]) -> None:
        stream.write(codecs.BOM_UTF8)  # or Excel reads the system's own encoding
        writer = csv.writer(_Lines(stream, "\r\n"), delimiter=";" if self.decimal_comma else ",")
        too_long = []
        for number, values in enumerate(grid, 1):
            writer.writerow(cells := list(map(self.cell, values)))
            if any(isinstance(cell, str) and len(cell) > EXCEL_CELL for cell in cells):
                too_long.append(number)
        if too_long:
            warn(
                f"Excel will break a cell of over {EXCEL_CELL:,} characters in row {too_long[0]} "
                f"({len(too_long):,} in all). An .xlsx output has room for them."
            )


def _encoded(text: str) -> bytes:
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    return text.encode("utf-8", "backslashreplace")


class _Lines:
    """Ends the rows. Asked to end them with LF itself, csv would leave a cell's CR unquoted."""

    def __init__(self, stream: BinaryIO, end: str = "\n") -> None:
        self._stream, self._end = stream, end

    def write(self, row: str) -> None:
        self._stream.write(_encoded(row.removesuffix("\r\n") + self._end))


def write_text(file: Path | None, text: str, *, backup: bool = False) -> None:
    with writing(file, backup=backup) as stream:
        stream.write(_encoded(text))


def write_table(
    file: Path | None,
    kind: str,
    columns: Sequence[str],
    rows: Iterable[dict[str, Any]],
    *,
    excel: ExcelCsv | None = None,
    backup: bool = False,
) -> None:
    grid = itertools.chain([columns], (list(map(row.get, columns)) for row in rows))
    with writing(file, backup=backup) as stream:
        if excel:
            excel.write(stream, grid)
        elif kind == "xlsx":
            from endpoint_handlers.tables.xlsx.workbook_writer import write_workbook

            write_workbook(stream, grid)
        elif kind == "jsonl":
            stream.writelines(_encoded(f"{to_json(row)}\n") for row in rows)
        else:
            writer = csv.writer(_Lines(stream), delimiter="\t" if kind == "tsv" else ",")
            writer.writerows(map(_csv_cell, cells) for cells in grid)
