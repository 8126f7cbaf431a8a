"""Rows as CSV, TSV, JSON Lines or a workbook."""

import csv
import datetime
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from endpoint_handlers.bulk.places import writing
from endpoint_handlers.console import Failure

TABLE_FORMATS = ("csv", "tsv", "jsonl", "xlsx")

_EXCEL_ROWS = 1_048_575  # below a header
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


def check_room(kind: str, rows: int) -> None:
    if kind == "xlsx" and rows > _EXCEL_ROWS:
        raise Failure(f"Excel holds {_EXCEL_ROWS:,} rows, not {rows:,}. Use another format.")


def _encoded(text: str) -> bytes:
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    return text.encode("utf-8", "backslashreplace")


class _Lines:
    """Ends rows with LF. Asked to do so itself, csv would leave a cell's CR unquoted."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def write(self, row: str) -> None:
        self._stream.write(_encoded(row.removesuffix("\r\n") + "\n"))


def write_text(file: Path | None, text: str) -> None:
    with writing(file) as stream:
        stream.write(_encoded(text))


def write_table(
    file: Path | None, kind: str, columns: Sequence[str], rows: Iterable[dict[str, Any]]
) -> None:
    grid = itertools.chain([columns], (list(map(row.get, columns)) for row in rows))
    with writing(file) as stream:
        if kind == "xlsx":
            from endpoint_handlers.bulk.workbooks import write_workbook

            write_workbook(stream, grid)
        elif kind == "jsonl":
            stream.writelines(_encoded(f"{to_json(row)}\n") for row in rows)
        else:
            writer = csv.writer(_Lines(stream), delimiter="\t" if kind == "tsv" else ",")
            writer.writerows(map(_csv_cell, cells) for cells in grid)
