"""Rows as CSV, TSV, JSON Lines or a workbook."""

import codecs
import csv
import datetime
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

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


def write_text(file: Path | None, text: str) -> None:
    with writing(file) as stream:
        stream.write(text.encode("utf-8", "backslashreplace"))


def write_table(
    file: Path | None, kind: str, columns: Sequence[str], rows: Iterable[dict[str, Any]]
) -> None:
    grid = itertools.chain([columns], (list(map(row.get, columns)) for row in rows))
    with writing(file) as stream:
        # JSON can hold half a surrogate pair, which UTF-8 cannot.
        text = codecs.getwriter("utf-8")(stream, "backslashreplace")
        if kind == "xlsx":
            from endpoint_handlers.bulk.workbooks import write_workbook

            write_workbook(stream, grid)
        elif kind == "jsonl":
            for row in rows:
                text.write(to_json(row) + "\n")
        else:
            writer = csv.writer(text, delimiter="\t" if kind == "tsv" else ",", lineterminator="\n")
            writer.writerows(map(_csv_cell, cells) for cells in grid)
