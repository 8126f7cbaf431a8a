"""Drop a request's work when its client leaves, whichever handler and engine are doing it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")

_current: ContextVar["Cancellation | None"] = ContextVar("cancellation", default=None)


class Cancellation:
    def __init__(self) -> None:
        self._futures: list[Future[Any]] = []
        self.cancelled = False

    def run(self, function: Callable[[], Result]) -> Result:
        """Call a function, taking in the work that it submits."""
        token = _current.set(self)
        try:
            return function()
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        """From any thread. Work that is submitted later is cancelled too."""
        self.cancelled = True
        for future in self._futures:
            future.cancel()

    def add(self, futures: Sequence[Future[Any]]) -> None:
        self._futures = [future for future in self._futures if not future.done()] + list(futures)
        if self.cancelled:
            self.cancel()


def watch(futures: Sequence[Future[Any]]) -> None:
    """An engine calls this with the futures that it hands out."""
    if (cancellation := _current.get()) is not None:
        cancellation.add(futures)


def check() -> None:
    """Long work that no engine does calls this between its parts."""
    if (cancellation := _current.get()) is not None and cancellation.cancelled:
        raise CancelledError


def checked(items: Iterable[Result]) -> Iterator[Result]:
    """The items, for as long as the client stays."""
    for item in items:
        check()
        yield item
