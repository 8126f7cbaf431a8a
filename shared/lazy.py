"""Replies whose long lists are iterators, which the server writes out as they are made."""

from collections.abc import Callable, Iterator
from typing import Any


def materialize(reply: Iterator[Any]) -> list[Any]:
    """The same reply with lists, as a container needs it."""
    return [materialize(item) if isinstance(item, Iterator) else item for item in reply]


def laziest_call(handler: Any) -> Callable[[Any], Any]:
    """A handler's `lazy_reply` where it has one. A subclass may have changed `__call__` alone."""
    call: Callable[[Any], Any] = handler
    return handler.lazy_reply if "lazy_reply" in vars(type(handler)) else call
