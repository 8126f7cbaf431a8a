"""How live sessions share the model, and the server's own time."""

import asyncio
import itertools
import time
from dataclasses import dataclass

from shared.cancellation import Cancellation

# Files have priority 0, and higher goes first. A client that sends far faster than real time comes
# last, or its final decodings could keep files waiting for ever.
FINAL_PRIORITY, PARTIAL_PRIORITY, FAST_SENDER_PRIORITY = 1, -1, -2


class TokenBucket:
    """Gains `rate` each second, up to `most`, and may be overdrawn."""

    def __init__(self, rate: float, most: float) -> None:
        self._rate, self._most = rate, most
        self._left, self._counted = most, time.monotonic()

    def left(self) -> float:
        now = time.monotonic()
        self._left = min(self._most, self._left + (now - self._counted) * self._rate)
        self._counted = now
        return self._left

    def spend(self, amount: float) -> None:
        self._left = max(-self._most, self.left() - amount)

    def seconds_overdrawn(self) -> float:
        return max(0.0, -self.left() / self._rate)


@dataclass(eq=False)
class SlotClaim:
    """A running decoding's hold on one of the `PartialSlots`."""

    priority: int
    cancellation: Cancellation


class PartialSlots:
    """Partial decodings use only the slots that final ones leave. Only the event loop uses it."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._running: list[SlotClaim] = []
        self._waiting: dict[asyncio.Event, None] = {}

    def has_room(self, wake: asyncio.Event) -> bool:
        """If not, `wake` is set when there is. Sessions are woken in the order that they asked."""
        if len(self._running) < self._slots:
            self.withdraw(wake)
            return True
        self._waiting[wake] = None
        return False

    def withdraw(self, wake: asyncio.Event) -> None:
        self._waiting.pop(wake, None)

    def add(self, claim: SlotClaim) -> None:
        """A final decoding always starts, and cancels a partial one if it needs that slot."""
        if claim.priority == FAST_SENDER_PRIORITY:
            return
        self._running.append(claim)
        partials = [one for one in self._running if one.priority == PARTIAL_PRIORITY]
        if partials and len(self._running) > self._slots:
            self._running.remove(partials[-1])
            partials[-1].cancellation.cancel()

    def remove(self, claim: SlotClaim) -> None:
        if claim in self._running:
            self._running.remove(claim)
        free = max(0, self._slots - len(self._running))
        for wake in list(itertools.islice(self._waiting, free)):
            self.withdraw(wake)
            wake.set()
