"""Any input file as a table, and the formats that have a row on each line."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.journal import VERSION
from endpoint_handlers.bulk.options import BulkOptions, kind_of
from endpoint_handlers.console import Failure
from endpoint_handlers.tables.delimited import SEPARATORS, find_layout, read_delimited
from endpoint_handlers.tables.header import DEFAULT_COLUMN, filled, matching
from endpoint_handlers.tables.table import Reading, Row, Table, no_such_column
from endpoint_handlers.tables.text_files import TextFile

FORMATS = ("txt", "csv", "tsv", "jsonl", "xlsx")

_DEEPEST = 100  # whatever stores or writes a row goes down it by recursion


def _plain_lines(file: TextFile, reading: Reading) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if text := line.removesuffix("\n") if reading.verbatim else line.strip():
            yield number, {DEFAULT_COLUMN: text}, text, None


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        level = [one for values in inner for one in values if isinstance(one, dict | list)]
        if not level:
            return False
    return True


def _record(number: int, line: str, reading: Reading) -> Row:
    column, then = reading.wanted, reading.version == 1
    try:
        # pandas writes NaN for a missing value.
        record = json.loads(
            line.removesuffix(","), parse_constant=float if then else lambda _: None
        )
        if isinstance(record, dict) and not then and _is_too_deep(record):
            raise RecursionError
    except (ValueError, RecursionError) as error:
        if isinstance(error, RecursionError) and not then:
            return number, {"line": line}, None, f"It is nested more than {_DEEPEST} deep"
        return number, {"line": line}, None, f"It is not JSON: {getattr(error, 'msg', 'too big')}"
    if isinstance(record, str):
        record = {column: record}
    if not isinstance(record, dict):
        return number, {"line": line}, None, "It is not a JSON object"
    if len(keys := [column] if column in record else matching(record, column)) > 1:
        return number, record, None, f"It has {len(keys)} keys named {column!r}"
    return number, record, record[keys[0]] if keys else None, None


def _records(file: TextFile, reading: Reading) -> Iterator[Row]:
    first = last = ""
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if line:
            first, last = first or line, line
            yield _record(number, line, reading)
    if first.startswith("[") and last.endswith("]"):
        raise Failure(f"{file.path} holds a JSON array. Write one object on each line.")


def _json_lines(file: TextFile, reading: Reading) -> Table:
    table = Table(_records(file, reading), reading)
    if table.texts or matching(table.columns, reading.wanted):
        return table
    for number, _, _, problem in itertools.islice(table, 1):
        if problem:
            raise Failure(f"{file.path}, line {number}: {problem}. Write an object on each line.")
    raise no_such_column(file.path, reading.column, table.columns)


def _read(path: Path, reading: Reading, options: BulkOptions) -> Table:
    kind = kind_of(path)
    if kind == "xlsx":
        from endpoint_handlers.tables.xlsx.workbook import read_workbook

        return read_workbook(path, reading, options.sheet)
    file = TextFile.open(path, options.encoding)
    if kind == "jsonl":
        return _json_lines(file, reading)
    if kind == "txt" and reading.wanted == DEFAULT_COLUMN and not reading.header:
        layout = find_layout(file, "\t", reading)  # Excel's "Unicode Text" is a table
        if layout.header is None or filled(layout.names) < 2:
            return Table(_plain_lines(file, reading), reading)
        return read_delimited(file, layout, reading)
    return read_delimited(file, find_layout(file, SEPARATORS, reading), reading)


def read_table(
    path: Path,
    column: str | None,
    options: BulkOptions,
    *,
    verbatim: bool = False,
    version: int = VERSION,
) -> Table:
    if kind_of(path) not in FORMATS or not path.is_file():
        raise Failure(f"{path} must be a file that ends in one of .{', .'.join(FORMATS)}.")
    if not path.stat().st_size:
        raise Failure(f"{path} is empty.")
    reading = Reading(column, options.header, options.quotes, verbatim, version)
    table = _read(path, Reading(column, version=1) if version == 1 else reading, options)
    if not table.count:
        raise Failure(f"{path} has no rows.")
    if not table.texts:
        raise Failure(f"{path} has no text in its column {reading.wanted!r}.")
    return table
