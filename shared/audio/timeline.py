"""Place audio by its timestamps, so that its times are those that a player shows."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Timed = tuple[float | None, float, Item]  # its timestamp and its length, in seconds

# A longer jump is taken for a broken timestamp, and the audio just goes on.
LONGEST_HOLE_SECONDS = 1800.0

JITTER_SECONDS = 0.2
# A jump is believed only if this much audio follows it, and the old clock does not come back.
_CONFIRMING_ITEMS, _CONFIRMING_SECONDS, _LEAST_FOLLOWING_SECONDS = 64, 1.0, 0.1


def with_silences(
    items: Iterable[Timed[Item]], origin: float | None
) -> Iterator[tuple[float, float, Item]]:
    """Each item with the seconds of silence before it, and its own. No audio is ever dropped.

    `origin` is the timestamp of the recording's start. With None, timestamps are ignored.
    """
    rest, ahead = iter(items), deque[Timed[Item]]()
    expected, patience = origin, 0
    while timed := (ahead.popleft() if ahead else next(rest, None)):
        time, seconds, item = timed
        silence = 0.0
        if patience:
            patience -= 1
        elif expected is not None and time is not None and abs(time - expected) > JITTER_SECONDS:
            ahead.extend(itertools.islice(rest, _CONFIRMING_ITEMS - len(ahead)))
            if (patience := _until_return(expected, [timed, *ahead])) == 0:
                following = seconds + sum(length for _, length, _ in ahead)
                jump, expected = time - expected, time
                if 0 < jump <= LONGEST_HOLE_SECONDS and following >= _LEAST_FOLLOWING_SECONDS:
                    silence = jump
        if expected is not None:
            expected += seconds
        yield silence, seconds, item


def _until_return(expected: float, items: Iterable[Timed[Item]]) -> int:
    """After how many items the timestamps are back on the old clock, or 0 if not soon."""
    start = expected
    for number, (time, seconds, _) in enumerate(items):
        if time is not None and abs(time - expected) <= JITTER_SECONDS / 2:
            return number
        if number and expected - start > _CONFIRMING_SECONDS:
            break
        expected += seconds
    return 0
