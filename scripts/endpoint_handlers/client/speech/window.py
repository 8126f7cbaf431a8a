"""How many requests to have in flight, where waiting in a queue counts towards a time-out."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass

_SPARE = 2.5  # one more in flight may double a request's time


@dataclass(eq=False)
class Turn:
    alone: bool  # no other request has been in flight beside it


class Window:
    """As TCP's: it closes to one at a time-out, and opens while requests have time to spare."""

    def __init__(self, most: int) -> None:
        self._most = self._size = most
        self._time_out = math.inf
        self._turns: list[Turn] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def turn(self) -> Iterator[Turn]:
        with self._changed:
            self._changed.wait_for(lambda: len(self._turns) < self._size)
            self._turns.append(own := Turn(alone=True))
            for turn in self._turns:
                turn.alone &= len(self._turns) == 1
        try:
            yield own
        finally:
            with self._changed:
                self._turns.remove(own)
                self._changed.notify_all()

    def timed_out(self, seconds: float) -> None:
        self._size, self._time_out = 1, seconds

    def answered(self, seconds: float) -> None:
        if _SPARE * seconds < self._time_out:
            self._size = min(self._most, self._size + 1)
