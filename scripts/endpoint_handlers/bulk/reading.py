"""Text, CSV, TSV and JSON Lines files, as people save them."""

import codecs
import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bs4 import UnicodeDammit

from endpoint_handlers.bulk.header import (
    DEFAULT_COLUMN,
    HEAD_ROWS,
    Cells,
    filled,
    find_header,
    likely_header,
    matching,
)
from endpoint_handlers.bulk.notes import note
from endpoint_handlers.bulk.options import BulkOptions, kind_of
from endpoint_handlers.bulk.table import Row, Table, from_grid, no_header, no_such_column
from endpoint_handlers.console import Failure, warn

FORMATS = ("txt", "csv", "tsv", "jsonl", "xlsx")

# Tried in order, after a byte-order mark. Statistical detectors misread short valid UTF-8.
_ENCODINGS = ["utf-8", "cp1252"]
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"  # not a character, so that no text holds it
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None) -> "TextFile":
        if encoding is None:
            encoding = UnicodeDammit(path.read_bytes(), user_encodings=_ENCODINGS).original_encoding
            if encoding and not encoding.startswith("utf"):
                note(f"{path} is not UTF-8, and is read as {encoding}. --encoding names another.")
        return cls(path, encoding or "utf-8")  # an empty file has none

    def lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.encoding) as stream:
                yield stream.readline().removeprefix(codecs.BOM_UTF8.decode())
                yield from stream
        except (LookupError, UnicodeError) as error:
            reason = getattr(error, "reason", error)
            message = f"{self.path} cannot be read as {self.encoding} ({reason}). Check --encoding."
            raise Failure(message) from None


def _grid(lines: Iterable[str], separator: str, *, strict: bool) -> Iterator[tuple[int, Cells]]:
    """Each row with the line that it starts on."""
    csv.field_size_limit(_LONGEST_CELL)
    typed = separator in ",;|"  # people type a space after these
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=typed, strict=strict)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise csv.Error(number) from None


@dataclass(frozen=True)
class _Layout:
    separator: str
    head: list[Cells]
    header: int | None

    @property
    def names(self) -> Cells:
        return likely_header(self.head) if self.header is None else self.head[self.header]


def _layout(file: TextFile, separators: str, column: str | None) -> _Layout:
    """The separator that gives the widest header. Each line is read alone: a title is not CSV."""
    lines = list(itertools.islice(file.lines(), HEAD_ROWS))
    layouts = []
    for separator in separators:
        head = [cells for line in lines for _, cells in _grid([line], separator, strict=False)]
        layouts.append(_Layout(separator, head, find_header(head, column)))
    return max(layouts, key=lambda one: (one.header is not None, filled(one.names), len(one.names)))


def _delimited(file: TextFile, layout: _Layout, column: str | None) -> Table:
    if (skipped := layout.header) is None:
        raise no_header(file.path, column, layout.head)
    # Spreadsheets leave a lone column's commas unquoted when their own separator is another.
    separator = layout.separator if len(layout.names) > 1 else _NO_SEPARATOR

    def lines() -> Iterator[str]:
        return itertools.islice(file.lines(), skipped, None)

    try:
        grid = ((skipped + n, cells) for n, cells in _grid(lines(), separator, strict=True))
        return from_grid(file.path, grid, column, separator=separator)
    except csv.Error as error:
        cause = f"{file.path}, line {skipped + error.args[0]}: a quote does not enclose its cell"
    if separator not in ("\t", _NO_SEPARATOR):
        raise Failure(f'{cause}. Put the whole cell in quotes, and write a quote in it as "".')
    warn(f"{cause}, so each line is read as a row, and quotes as text.")
    rows = (line.rstrip("\n").split(separator) for line in itertools.islice(lines(), 1, None))
    plain = enumerate(itertools.chain([layout.names], rows), skipped + 1)
    return from_grid(file.path, plain, column, separator=separator)


def _plain_lines(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if text := line.strip():
            yield number, {DEFAULT_COLUMN: text}, text, None


def _records(file: TextFile, column: str) -> Iterator[Row]:
    started = False
    for number, line in enumerate(file.lines(), 1):
        if not (line := line.strip()):
            continue
        if not started and line.startswith("["):
            raise Failure(f"{file.path} holds a JSON array. Write one object on each line.")
        started = True
        try:
            record = json.loads(line.removesuffix(","))
        except (ValueError, RecursionError) as error:
            yield (
                number,
                {"line": line},
                None,
                f"It is not JSON: {getattr(error, 'msg', 'too big')}",
            )
            continue
        if isinstance(record, str):
            record = {column: record}
        if not isinstance(record, dict):
            yield number, {"line": line}, None, "It is not a JSON object"
        elif len(keys := [column] if column in record else matching(record, column)) > 1:
            yield number, record, None, f"It has {len(keys)} keys named {column!r}"
        else:
            yield number, record, record[keys[0]] if keys else None, None


def _read(path: Path, column: str | None, options: BulkOptions) -> Table:
    kind = kind_of(path)
    if kind == "xlsx":
        from endpoint_handlers.bulk.workbooks import read_workbook

        return read_workbook(path, column, options.sheet)
    file = TextFile.open(path, options.encoding)
    if kind == "jsonl":
        table = Table(_records(file, column or DEFAULT_COLUMN))
        if not table.texts and not matching(table.columns, column or DEFAULT_COLUMN):
            for number, _, _, problem in itertools.islice(table, 1):
                if problem:
                    raise Failure(
                        f"{path}, line {number}: {problem}. Write an object on each line."
                    )
            raise no_such_column(path, column, table.columns)
        return table
    if kind == "txt" and column in (None, DEFAULT_COLUMN):
        layout = _layout(file, "\t", column)  # Excel's "Unicode Text" is a table
        if layout.header is None or filled(layout.names) < 2:
            return Table(_plain_lines(file))
        return _delimited(file, layout, column)
    return _delimited(file, _layout(file, _SEPARATORS, column), column)


def read_table(path: Path, column: str | None, options: BulkOptions) -> Table:
    if kind_of(path) not in FORMATS or not path.is_file():
        raise Failure(f"{path} must be a file that ends in one of .{', .'.join(FORMATS)}.")
    table = _read(path, column, options)
    if not table.count:
        raise Failure(f"{path} has no rows.")
    if not table.texts:
        raise Failure(f"{path} has no text in its column {column or DEFAULT_COLUMN!r}.")
    return table
