"""Finish a run whose resume file is of an earlier version.

Those releases misread some inputs, and the file knows its input only by a hash of the rows as read.
So the input is read once more as it was then, which shows that it has not changed and what the
model was asked. A result is kept where the model would be asked the same today.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from endpoint_handlers.bulk.blocks import Item
from endpoint_handlers.bulk.journal import Result
from endpoint_handlers.tables.header import DEFAULT_COLUMN, Cells, filled, matching, width


class Run(NamedTuple):
    """What that release made of today's command line."""

    facts: dict[str, Any]  # those that it would have described otherwise
    items: Iterable[Item]


def find_header_as_version_1(head: Sequence[Cells], column: str | None) -> int | None:
    rows = [index for index, cells in enumerate(head) if matching(cells, column or DEFAULT_COLUMN)]
    if column is None:
        rows = [i for i in rows if i == 0 or filled(head[i - 1]) < filled(head[i])]
        rows = [i for i in rows if not any(str(cell).strip().isdecimal() for cell in head[i])]
    return max(rows, key=lambda index: width(head[index]), default=None)


def with_results(
    items: Iterable[Item], earlier: Iterable[Item], results: Iterable[Result]
) -> Iterator[Item]:
    """Both readings go through the same files in order, but either may have rows of its own."""
    answered = zip(earlier, results, strict=False)
    then, result = next(answered, (None, None))
    sources = set()
    for item in items:
        sources.add(item.source)
        while then and then.source in sources and _is_before(then, item):
            then, result = next(answered, (None, None))
        yield item._replace(known=result) if then == item else item


def _is_before(then: Item, item: Item) -> bool:
    return then.source != item.source or int(then.place or 0) < int(item.place or 0)
