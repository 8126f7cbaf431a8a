"""Find a table's header among its first rows, and name its columns."""

import statistics
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

DEFAULT_COLUMN = "text"
HEAD_ROWS = 100  # a header lies within them

Cells = Sequence[Any]


def folded(name: Any) -> str:
    """Names that differ only in case, spacing or the encoding of accents are the same."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def filled(cells: Cells) -> int:
    return sum(not is_blank(cell) for cell in cells)


def width(cells: Cells) -> int:
    return max((place for place, cell in enumerate(cells, 1) if not is_blank(cell)), default=0)


def matching(names: Iterable[Any], wanted: str) -> list[Any]:
    """The name as it was typed, or else all that fold to it."""
    alike = [name for name in names if name is not None and folded(name) == folded(wanted)]
    return [name for name in alike if str(name).strip() == wanted] or alike


def _is_title(head: Sequence[Cells], index: int) -> bool:
    """Whether it is narrower than most rows below it. A spreadsheet pads a title with blanks."""
    own = 1 if width(head[index]) == 1 else len(head[index])
    below = [count for count in map(width, head[index + 1 :]) if count]
    return not below or own < statistics.median_low(below)


def _could_be_data(head: Sequence[Cells], index: int) -> bool:
    """Whether a row above it is full enough to be the header, with no gap to set the two apart."""
    cells, below = head[index], head[index + 1 :]
    full = min(filled(cells), max(map(width, below), default=0) or filled(cells))
    if not any(filled(above) >= full for above in head[:index]):
        return False
    set_apart = not filled(head[index - 1]) and any(map(filled, below[:1]))
    return not set_apart or any(str(cell).strip().isdecimal() for cell in cells)


def find_header(head: Sequence[Cells], column: str | None) -> int | None:
    """The first row that names the column, unless it is too narrow to be more than a title."""
    rows = [index for index, cells in enumerate(head) if matching(cells, column or DEFAULT_COLUMN)]
    if not rows:
        return None
    first = next((index for index in rows if not _is_title(head, index)), rows[0])
    # Without --column, a cell that says "text" may be a value and not a column's name.
    return None if column is None and _could_be_data(head, first) else first


def likely_header(head: Sequence[Cells]) -> Cells:
    """The first row with as many values as most have, for a message to show."""
    usual = statistics.median_high([count for count in map(filled, head) if count] or [1])
    return next((cells for cells in head if filled(cells) >= usual), [])


def unique(name: str, taken: Iterable[str]) -> str:
    used = set(taken)
    candidate, number = name, 1
    while candidate in used:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def column_names(header: Cells, count: int) -> list[str]:
    names: list[str] = []
    for place in range(count):
        cell = header[place] if place < len(header) else None
        names.append(unique(f"column_{place + 1}" if is_blank(cell) else str(cell).strip(), names))
    return names
