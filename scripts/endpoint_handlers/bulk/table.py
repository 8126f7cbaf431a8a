"""A table that has been read once and set aside on disk, so that any length fits in memory."""

import itertools
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.header import (
    DEFAULT_COLUMN,
    Cells,
    column_names,
    is_blank,
    likely_header,
    matching,
    width,
)
from endpoint_handlers.console import Failure

# Its line or row in the file, its values, its text, and what is wrong with it.
Row = tuple[int, dict[str, Any], Any, str | None]

_ROWS_AT_ONCE = 256
_NAMES_SHOWN = 20


class Table:
    def __init__(self, rows: Iterable[Row], order: Sequence[str] = (), unit: str = "line") -> None:
        """Columns come as in `order`, which `rows` may add to, and then as they first appear."""
        self.unit, self.count, self.texts = unit, 0, 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        seen: dict[str, Any] = {}
        rows = iter(rows)
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            pickle.dump(chunk, self._spool)
            self.count += len(chunk)
            for _, values, text, _ in chunk:
                seen.update(values)
                self.texts += not is_blank(text)
        self.columns = [name for name in dict.fromkeys((*order, *seen)) if name in seen]

    def __iter__(self) -> Iterator[Row]:
        self._spool.seek(0)
        for _ in range(0, self.count, _ROWS_AT_ONCE):
            yield from pickle.load(self._spool)


def no_such_column(file: Path, column: str | None, names: Iterable[Any]) -> Failure:
    shown = [repr(str(name).strip()[:40]) for name in names if not is_blank(name)]
    if not shown:
        return Failure(f"{file} is empty.")
    cause = (
        f"has no column {column!r}" if column else f'has no header with "{DEFAULT_COLUMN}" in it'
    )
    return Failure(
        f"{file} {cause}. Its columns seem to be {', '.join(shown[:_NAMES_SHOWN])}. Name one with "
        "--column. A file without a header can be a .txt file, with one text on each line."
    )


def no_header(file: Path, column: str | None, head: Sequence[Cells]) -> Failure:
    return no_such_column(file, column, likely_header(head))


def from_grid(
    file: Path, grid: Iterator[tuple[int, Cells]], column: str | None, *, separator: str | None
) -> Table:
    """`grid` starts at the header. A workbook has no separator."""
    _, header = next(grid)
    wanted = matching(header, column or DEFAULT_COLUMN)
    if len(wanted) > 1:
        raise Failure(f"{file} has {len(wanted)} columns named {wanted[0]!r}. Rename all but one.")
    place, named = list(header).index(wanted[0]), len(header)
    names = column_names(header, named)
    blank_names = [index for index, cell in enumerate(header) if is_blank(cell)]

    def rows() -> Iterator[Row]:
        for number, cells in grid:
            if all(map(is_blank, cells)):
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

    return Table(rows(), names, "line" if separator else "row")
