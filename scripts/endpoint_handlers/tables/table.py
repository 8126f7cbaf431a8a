"""What every format's table offers, and how a file is to be read as one."""

import itertools
import os
import pickle
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from endpoint_handlers.console import Failure, note
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.header import (
    DEFAULT_COLUMN,
    HEAD_ROWS,
    Cells,
    column_names,
    filled,
    find_header,
    is_blank,
    likely_header,
    matching,
    width,
)

Values = dict[str, Any]  # a row's cells, by their column's name
# A row's number in the file, its values, its text, and what is wrong with it.
Row = tuple[int, Values, Any, str | None]

_ROWS_AT_ONCE = 256
_NAMES_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Where the texts are in a table. Every command that reads one has these options."""

    column: Annotated[str | None, Option(help="The column to read. Default: text.")] = None
    pair_column: Annotated[
        str | None, Option(metavar="NAME", help="The second text of a pair.")
    ] = None
    sheet: Annotated[str | None, Option(help="Default: the one that has the column.")] = None
    header: Annotated[
        int | None, Option(min=1, metavar="ROW", help="The header's row, from 1. Default: found.")
    ] = None
    quotes: Annotated[
        bool | None,
        Option("--quotes/--no-quotes", help="Whether quotes enclose cells. Default: found."),
    ] = None
    encoding: Annotated[str | None, Option(help="Such as cp1252. Default: UTF-8 or UTF-16.")] = None


@dataclass(frozen=True, kw_only=True)
class Reading(TableOptions):
    """How to read a file as a table."""

    verbatim: bool = False  # white space is part of a text
    recordings: bool = False  # the column holds recordings, or their paths

    @property
    def wanted(self) -> str:
        return self.column or DEFAULT_COLUMN

    @property
    def head_rows(self) -> int:
        return max(HEAD_ROWS, self.header or 0)

    def is_text(self, cell: Any) -> bool:
        return cell not in (None, "") if self.verbatim else not is_blank(cell)

    def find_header(self, head: Sequence[Cells]) -> int | None:
        if self.header is None:
            return find_header(head, self.column)
        named = self.header <= len(head) and matching(head[self.header - 1], self.wanted)
        return self.header - 1 if named else None

    def note_rows_above(self, file: Source, head: Sequence[Cells], header: int | None) -> None:
        if header and any(map(filled, head[:header])) and not self.header:
            left_out = "what is above it is left out. --header names another"
            note(f"{file}: the header is row {header + 1}, and {left_out}.")


class Table(ABC):
    """Rows that can be gone through any number of times."""

    columns: list[str]
    count: int
    texts: int  # the rows that have one
    unit: str  # what a row's number counts
    separator: str | None = None
    schema: Any = None  # Arrow's, if the file has types

    @abstractmethod
    def rows(self, columns: Collection[str] | None = None) -> Iterator[Row]:
        """A row's values include those of `columns`, and may leave out the others."""

    def __iter__(self) -> Iterator[Row]:
        return self.rows()


class _Spool:
    """One temporary file serves all the tables that exist together, as there may be thousands."""

    _shared: Callable[[], "_Spool | None"] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    @classmethod
    def get(cls) -> "_Spool":
        cls._shared = weakref.ref(spool := cls._shared() or cls())
        return spool


class SpooledTable(Table):
    """It is read once and kept on disk, so that it can be of any length."""

    def __init__(
        self,
        rows: Iterable[Row],
        reading: Reading,
        order: Sequence[str] = (),
        *,
        separator: str | None = None,
        unit: str = "line",
    ) -> None:
        """Columns come as in `order`, which `rows` may add to, and then as they first appear."""
        self.separator, self.unit, self.count, self.texts = separator, unit, 0, 0
        self._spool, self._starts = _Spool.get(), []
        seen: dict[str, Any] = {}
        rows = iter(rows)
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            self._starts.append(self._spool.file.seek(0, os.SEEK_END))
            pickle.dump(chunk, self._spool.file)
            self.count += len(chunk)
            for _, values, text, _ in chunk:
                seen.update(values)
                self.texts += reading.is_text(text)
        names = dict.fromkeys((*order, *seen))
        self.columns = [name for name in names if name in seen or not self.count]

    def rows(self, columns: Collection[str] | None = None) -> Iterator[Row]:
        for start in self._starts:
            self._spool.file.seek(start)
            yield from pickle.load(self._spool.file)


class MissingColumn(Failure):
    """The table lacks the column to read."""


def listed(names: Iterable[Any]) -> str:
    shown = [repr(str(name).strip()[:40]) for name in names if not is_blank(name)]
    return ", ".join(shown[:_NAMES_SHOWN])


def no_such_column(file: Source, column: str | None, names: Iterable[Any]) -> Failure:
    if not (shown := listed(names)):
        return Failure(f"{file} is empty.")
    cause = (
        f"has no column {column!r}" if column else f'has no header with "{DEFAULT_COLUMN}" in it'
    )
    return MissingColumn(
        f"{file} {cause}. Its columns seem to be {shown}. Name one with "
        "--column, or the header's row with --header. A file without a header can be a .txt "
        "file, with one text on each line."
    )


def no_header(file: Source, reading: Reading, head: Sequence[Cells]) -> Failure:
    if reading.header is None:
        return no_such_column(file, reading.column, likely_header(head))
    if reading.header > len(head) or not filled(head[reading.header - 1]):
        return Failure(f"Row {reading.header} of {file} is empty. Check --header.")
    return no_such_column(file, reading.column, head[reading.header - 1])


def from_grid(
    file: Source, grid: Iterator[tuple[int, Cells]], reading: Reading, *, separator: str | None
) -> Table:
    """`grid` starts at the header. A workbook has no separator."""
    first, header = next(grid)
    if not (wanted := matching(header, reading.wanted)):
        raise Failure(f"{file}, line {first}: a quote in the header does not enclose its cell.")
    if len(wanted) > 1:
        raise Failure(f"{file} has {len(wanted)} columns named {wanted[0]!r}. Rename all but one.")
    place, named = list(header).index(wanted[0]), len(header)
    names = column_names(header, named)
    blank_names = [index for index, cell in enumerate(header) if is_blank(cell)]

    def rows() -> Iterator[Row]:
        for number, cells in grid:
            if all(map(is_blank, cells)) and not any(
                map(reading.is_text, cells[place : place + 1])
            ):
                continue
            problem = None
            if len(cells) < named:
                cells = [*cells, *[None] * (named - len(cells))]
            elif len(cells) > named:
                cells = cells[: max(named, width(cells))]
                names[:] = column_names(header, max(len(names), len(cells)))
                if separator and len(cells) > named:
                    problem = (
                        f"It has {len(cells)} cells and the header has {named}. "
                        f"Put a text that holds {separator!r} in quotes"
                    )
            values = dict(zip(names, cells, strict=False))
            for index in blank_names:
                if is_blank(cells[index]):
                    del values[names[index]]
            yield number, values, cells[place], problem

    return SpooledTable(
        rows(), reading, names, separator=separator, unit="line" if separator else "row"
    )
