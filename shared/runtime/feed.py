"""One request's tasks, handed to an engine as its earlier ones finish."""

import contextlib
import queue
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shared.errors import EngineStoppedError

Task = TypeVar("Task")
Submit = Callable[[Sequence[Task], Hashable], Sequence[Future[Any]]]


@dataclass(frozen=True, eq=False)
class SteadyOwner:
    """What an `OrderedFeed` submits its tasks as."""

    width: int


class Feed(Generic[Task]):
    """Call `put` once to begin and once after each `take`, even with no tasks. Then `close`.

    An engine can therefore tell that tasks are on their way, and start them at a step that
    depends on the request's earlier tasks and never on how fast this thread was.
    """

    def __init__(self, submit: Submit[Task]) -> None:
        self.closed = self.promised_more = False
        self._submit = submit
        self._tasks: dict[Future[Any], Task] = {}
        self._watched: set[Future[Any]] = set()
        self._finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()

    def put(self, tasks: Sequence[Task], *, more: bool = False) -> None:
        """With `more`, another `put` must follow before the next `take`."""
        self.promised_more = more
        futures = self._submit(tasks, self)
        self._tasks.update(zip(futures, tasks, strict=True))
        self.watch(futures)

    def watch(self, futures: Sequence[Future[Any]]) -> None:
        """An engine calls this before it starts the tasks, so that `take` has their true order."""
        for future in futures:
            if future not in self._watched:
                self._watched.add(future)
                future.add_done_callback(self._finished.put)

    def take(self) -> tuple[Task, Any]:
        """Wait for the next task to finish, and give it with its result."""
        future = self._finished.get()
        self._watched.remove(future)
        return self._tasks.pop(future), future.result()

    def close(self) -> None:
        self.closed = True
        for future in self._tasks:
            future.cancel()
        with contextlib.suppress(EngineStoppedError):
            self._submit([], self)  # wakes an engine that is waiting for the next `put`


class OrderedFeed(Feed[Task]):
    """For an engine that never waits for a `put`. Results are taken in the order of their tasks.

    What is put then follows from the results alone. `width` is the slots that the engine keeps for
    them at every step, so that its rounding does not depend on when each came.
    """

    def __init__(self, submit: Submit[Task], width: int = 0) -> None:
        super().__init__(submit)
        self.owner = SteadyOwner(width)

    def put(self, tasks: Sequence[Task], *, more: bool = False) -> None:
        self._tasks.update(zip(self._submit(tasks, self.owner), tasks, strict=True))

    def take(self) -> tuple[Task, Any]:
        future = next(iter(self._tasks))
        return self._tasks.pop(future), future.result()

    def close(self) -> None:
        for future in self._tasks:
            future.cancel()


class WaveFeed(OrderedFeed[Task]):
    """For an engine that wants its tasks together: the next wave starts when one has ended."""

    def __init__(self, submit: Submit[Task]) -> None:
        super().__init__(submit)
        self._next_wave: list[Task] = []

    def put(self, tasks: Sequence[Task], *, more: bool = False) -> None:
        self._next_wave += tasks

    def take(self) -> tuple[Task, Any]:
        if not self._tasks:
            wave, self._next_wave = self._next_wave, []
            super().put(wave)
        return super().take()
