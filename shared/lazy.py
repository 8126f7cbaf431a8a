"""Replies whose long lists are iterators, which the server writes out as they are made."""

from collections.abc import Iterator
from typing import Any


def materialize(reply: Iterator[Any]) -> list[Any]:
    """The same reply with lists for its iterators, which a container cannot write as JSON."""
    return [materialize(item) if isinstance(item, Iterator) else item for item in reply]
