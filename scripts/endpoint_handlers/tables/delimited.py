"""CSV and TSV. Reading finds which separator a file has, and whether its quotes enclose cells."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from endpoint_handlers.console import Failure, warn
from endpoint_handlers.outputs import to_utf8
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.cells import EXCEL_CELL, as_text, to_grid, to_json
from endpoint_handlers.tables.header import Cells, filled, likely_header
from endpoint_handlers.tables.table import Reading, Table, Values, from_grid, no_header
from endpoint_handlers.tables.text_files import TextFile

_SEPARATORS = ",;\t|"

_NO_SEPARATOR = "\uffff"  # a Unicode noncharacter, which no text holds
_LONGEST_CELL = 2**31 - 1
_FORMULA = re.compile(r"\s*(?![+-]\d[\d.,]*(?:[eE][+-]?\d+)?%?\s*$)[=+@-]")
_PLAIN = (float, int, type(None))


def _reader(lines: Iterable[str], separator: str, *, padded: bool, strict: bool) -> Iterator[Cells]:
    csv.field_size_limit(_LONGEST_CELL)
    padded = padded and separator in ",;|"  # people type a space after these
    return csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=strict)


@dataclass(frozen=True)
class DelimitedHead:
    """A file's first rows, as one separator splits them."""

    separator: str
    head: list[Cells]
    header: int | None  # its index among them

    @property
    def names(self) -> Cells:
        return likely_header(self.head) if self.header is None else self.head[self.header]


def split_head(file: TextFile, separators: str, reading: Reading) -> DelimitedHead:
    """The separator that gives the widest header. Each line is read alone: a title is not CSV."""
    lines = list(itertools.islice(file.lines(), reading.head_rows))
    splits = []
    for separator in separators:
        readers = (_reader([line], separator, padded=True, strict=False) for line in lines)
        head = [cells for reader in readers for cells in reader]
        splits.append(DelimitedHead(separator, head, reading.find_header(head)))
    return max(splits, key=lambda one: (one.header is not None, filled(one.names), len(one.names)))


class _Grid:
    """The rows from the header on, each with the line that it starts on."""

    def __init__(
        self, file: TextFile, split: DelimitedHead, skipped: int, *, verbatim: bool
    ) -> None:
        self._file, self._names, self._skipped = file, split.names, skipped
        # Spreadsheets leave a lone column's commas unquoted when their own separator is another.
        self.separator = split.separator if len(split.names) > 1 else _NO_SEPARATOR
        # A prompt's first space is its own, unless the header has one after its separators too.
        self._padded = not verbatim or f"{self.separator} " in next(self._lines())
        self.line = skipped + 1
        self.doubt: str | None = None  # about the first quotes that may have joined rows
        self.has_quoted_breaks = False  # a cell of several lines that cannot be separate rows

    def _lines(self) -> Iterator[str]:
        return itertools.islice(self._file.lines(), self._skipped, None)

    def plain(self) -> Iterator[tuple[int, Cells]]:
        lines = itertools.islice(self._lines(), 1, None)
        rows = (line.rstrip("\n").split(self.separator) for line in lines)
        return enumerate(itertools.chain([self._names], rows), self._skipped + 1)

    def quoted(self) -> Iterator[tuple[int, Cells]]:
        taken: list[str] = []  # the lines of the row being read

        def lines() -> Iterator[str]:
            for line in self._lines():
                taken.append(line)
                yield line

        for cells in _reader(lines(), self.separator, padded=self._padded, strict=True):
            if len(taken) > 1 or len(cells) < len(self._names):
                self._check_quotes(taken, cells)
            yield self.line, cells
            self.line += len(taken)
            taken.clear()

    def _check_quotes(self, lines: list[str], cells: Cells) -> None:
        """Note a doubt if a stray quote, closed by an inch mark perhaps, has joined rows."""
        counts, named = [line.count(self.separator) + 1 for line in lines], len(self._names)
        if len(lines) == 1:
            doubtful = counts[0] == named and self.separator == "\t"
        elif self.separator == "\t":  # few cells hold a tab, and many hold a comma
            doubtful = min(counts[0], counts[-1]) >= max(2, min(named, len(cells)))
        else:
            inches = any("\n" in cell and cell[-1].isdecimal() for cell in cells)
            doubtful = inches and set(counts) == {named}
        if doubtful and not self.doubt:
            last = self.line + len(lines) - 1
            joined = f"the lines up to {last}" if len(lines) > 1 else "cells"
            self.doubt = f"line {self.line}: a quote joins {joined}, which also fit the header"
        self.has_quoted_breaks |= len(lines) > 1 and not doubtful


def read_delimited(file: TextFile, split: DelimitedHead, reading: Reading) -> Table:
    if split.header is None:
        raise no_header(file.source, reading, split.head)
    reading.note_rows_above(file.source, split.head, split.header)
    grid = _Grid(file, split, split.header, verbatim=reading.verbatim)

    def table(rows: Iterator[tuple[int, Cells]]) -> Table:
        return from_grid(file.source, rows, reading, separator=grid.separator)

    if reading.quotes is False:
        return table(grid.plain())
    try:
        quoted = table(grid.quoted())
    except csv.Error:
        cause = f"{file.source}, line {grid.line}: a quote does not enclose its cell"
        if reading.quotes or grid.separator not in ("\t", _NO_SEPARATOR):
            advice = 'Put the whole cell in quotes, and write a quote in it as ""'
            raise Failure(f"{cause}. {advice}. --no-quotes reads quotes as text.") from None
        warn(f"{cause}, so each line is read as a row, and quotes as text.")
        return table(grid.plain())
    if not grid.doubt or reading.quotes:
        return quoted
    if grid.separator != "\t" or grid.has_quoted_breaks:
        warn(f"{file.source}, {grid.doubt}. They are read as one. --no-quotes keeps them apart.")
        return quoted
    warn(f"{file.source}, {grid.doubt}. They are kept apart. --quotes reads them as one.")
    return table(grid.plain())


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run it, quoted or not.
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, _PLAIN):
        return value
    return to_json(value) if isinstance(value, dict | list) else as_text(value)


class _LineEnds:
    """Ends the rows. Asked to end them with LF itself, csv would leave a cell's CR unquoted."""

    def __init__(self, stream: BinaryIO, end: str = "\n") -> None:
        self._stream, self._end = stream, end

    def write(self, row: str) -> None:
        self._stream.write(to_utf8(row.removesuffix("\r\n") + self._end))


class Csv:
    is_binary = False
    separator = ","  # for writing. A file that is read may have any

    def read(self, source: Source, reading: Reading) -> Table:
        file = TextFile.open(source, reading.encoding)
        return read_delimited(file, split_head(file, _SEPARATORS, reading), reading)

    def write(self, stream: BinaryIO, columns: Sequence[str], rows: Iterable[Values]) -> None:
        writer = csv.writer(_LineEnds(stream), delimiter=self.separator)
        writer.writerows(map(_csv_cell, cells) for cells in to_grid(columns, rows))


class Tsv(Csv):
    separator = "\t"


class ExcelCsv(Csv):
    """Where numbers have a decimal comma, Excel expects semicolons between the cells."""

    def __init__(self, *, decimal_comma: bool) -> None:
        self._decimal_comma, self.separator = decimal_comma, ";" if decimal_comma else ","

    def _cell(self, value: Any) -> Any:
        if self._decimal_comma and isinstance(value, float):
            return str(value).replace(".", ",")
        return _csv_cell(value)

    def write(self, stream: BinaryIO, columns: Sequence[str], rows: Iterable[Values]) -> None:
        stream.write(codecs.BOM_UTF8)  # or Excel reads the system's own encoding
        writer = csv.writer(_LineEnds(stream, "\r\n"), delimiter=self.separator)
        too_long = []
        for number, values in enumerate(to_grid(columns, rows), 1):
            writer.writerow(cells := list(map(self._cell, values)))
            if any(isinstance(cell, str) and len(cell) > EXCEL_CELL for cell in cells):
                too_long.append(number)
        if too_long:
            warn(
                f"Excel will break a cell of over {EXCEL_CELL:,} characters in row {too_long[0]} "
                f"({len(too_long):,} in all). An .xlsx output has room for them."
            )
