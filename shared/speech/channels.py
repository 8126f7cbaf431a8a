"""A channel of a recording, and what is known of its languages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from shared.audio import SAMPLE_RATE
from shared.audio.chunks import Chunk

ENOUGH_SECONDS = 8.0  # of speech, to tell its language
_MOST_CHUNKS_AHEAD = 16


@dataclass(eq=False)
class Channel:
    language: str | None  # that of the latest speech
    speaker: str | None = None
    sample: Chunk | None = None  # where to detect it, before any chunk is decoded
    earlier: set[str] = field(default_factory=set)

    @property
    def known(self) -> set[str]:
        return self.earlier | {self.language} if self.language else set()


def _sample(first: list[Chunk], chunk_seconds: int, is_long: bool) -> Chunk | None:
    """A short recording's one chunk needs none, since its decoding finds the language."""
    if len(first) < 2 and not is_long:
        return None
    if len(first) < 2 or first[-1].speech_seconds() >= ENOUGH_SECONDS:
        return first[-1]
    samples = np.concatenate([chunk.samples for chunk in first])
    return Chunk(first[0].start, samples[: chunk_seconds * SAMPLE_RATE])


def with_samples(
    chunks: Iterable[tuple[Channel, Chunk]], chunk_seconds: int, *, is_long: bool
) -> Iterator[tuple[Channel, Chunk]]:
    """Hold back each channel's first chunks, until they have enough speech for its `sample`."""
    held: defaultdict[Channel, list[Chunk]] = defaultdict(list)
    released: set[Channel] = set()

    def release(channel: Channel) -> Iterator[tuple[Channel, Chunk]]:
        if channel not in released:
            released.add(channel)
            channel.sample = _sample(held[channel], chunk_seconds, is_long)
        return ((channel, chunk) for chunk in held.pop(channel))

    for channel, chunk in chunks:
        (first := held[channel]).append(chunk)
        is_full = len(first) == _MOST_CHUNKS_AHEAD or sum(c.seconds for c in first) >= chunk_seconds
        if channel in released or is_full or chunk.speech_seconds() >= ENOUGH_SECONDS:
            yield from release(channel)
    for channel in list(held):
        yield from release(channel)
