"""JSON Lines: an object, or a text, on each line."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from endpoint_handlers.console import Failure
from endpoint_handlers.outputs import to_utf8
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.cells import to_json
from endpoint_handlers.tables.header import matching
from endpoint_handlers.tables.table import Reading, Row, SpooledTable, Table, Values, no_such_column
from endpoint_handlers.tables.text_files import TextFile

_DEEPEST = 100  # whatever stores or writes a row goes down it by recursion


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        level = [one for values in inner for one in values if isinstance(one, dict | list)]
        if not level:
            return False
    return True


class JsonLines:
    is_binary = False

    def parse(self, line: str) -> Any:
        record = json.loads(line, parse_constant=lambda _: None)  # pandas writes NaN for no value
        if isinstance(record, dict) and _is_too_deep(record):
            raise RecursionError
        return record

    def _row(self, number: int, line: str, column: str) -> Row:
        try:
            record = self.parse(line.removesuffix(","))
        except RecursionError:
            return number, {"line": line}, None, f"It is nested more than {_DEEPEST} deep"
        except ValueError as error:
            cause = getattr(error, "msg", "too big")
            return number, {"line": line}, None, f"It is not JSON: {cause}"
        if isinstance(record, str):
            record = {column: record}
        if not isinstance(record, dict):
            return number, {"line": line}, None, "It is not a JSON object"
        if len(keys := [column] if column in record else matching(record, column)) > 1:
            return number, record, None, f"It has {len(keys)} keys named {column!r}"
        return number, record, record[keys[0]] if keys else None, None

    def _rows(self, file: TextFile, reading: Reading) -> Iterator[Row]:
        first = last = ""
        for number, line in enumerate(map(str.strip, file.lines()), 1):
            if line:
                first, last = first or line, line
                yield self._row(number, line, reading.wanted)
        if first.startswith("[") and last.endswith("]"):
            raise Failure(f"{file.source} holds a JSON array. Write one object on each line.")

    def read(self, source: Source, reading: Reading) -> Table:
        table = SpooledTable(self._rows(TextFile.open(source, reading.encoding), reading), reading)
        if table.texts or not table.count or matching(table.columns, reading.wanted):
            return table
        for number, _, _, problem in itertools.islice(table, 1):
            if problem:
                raise Failure(f"{source}, line {number}: {problem}. Write an object on each line.")
        raise no_such_column(source, reading.column, table.columns)

    def write(self, stream: BinaryIO, columns: Sequence[str], rows: Iterable[Values]) -> None:
        stream.writelines(to_utf8(f"{to_json(row)}\n") for row in rows)
