"""Cut tracks of speech into short subsegments, each with one voice, which is embedded once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shared.audio import SAMPLE_RATE
from shared.audio.cuts import runs
from shared.audio.decode import Samples
from shared.speakers.activity import FRAME_SECONDS, TRACKS, Stretch

SHORTEST_EMBEDDED_SECONDS = 0.25

# The segmentation model misses some changes between similar voices. Short subsegments let the
# embeddings find those, but a shorter subsegment has a noisier embedding.
_LONGEST = round(2.0 / FRAME_SECONDS)
_SHORTEST_CUT = round(0.5 / FRAME_SECONDS)
_SHORTEST_EMBEDDED = round(SHORTEST_EMBEDDED_SECONDS / FRAME_SECONDS)
_QUIET_FRAMES = 7  # a cut goes where this many frames are quietest, so not into a plosive


@dataclass(frozen=True)
class Subsegment:
    start: float
    end: float
    track: int
    clean_seconds: float  # in which nobody else speaks, or 0 if too few to tell a voice by


def _cut(start: int, end: int, power: np.ndarray) -> list[tuple[int, int]]:
    """At the quietest moment first, since a change of speaker is likeliest there."""
    if end - start <= _LONGEST:
        return [(start, end)]
    earliest = start + _SHORTEST_CUT
    middle = earliest + int(power[earliest : end - _SHORTEST_CUT].argmin())
    return _cut(start, middle, power) + _cut(middle, end, power)


def find_subsegments(stretch: Stretch) -> Iterator[tuple[Subsegment, Samples]]:
    """In order of their starts, each with the clip to embed, which is empty if it is too short."""
    if not stretch.active.any():
        return
    power = np.convolve(np.square(stretch.samples).mean(1), np.ones(_QUIET_FRAMES), "same")
    spans = sorted(
        (start, end, track)
        for track in range(TRACKS)
        for first, last in runs(stretch.active[:, track])
        for start, end in _cut(first, last, power)
    )
    alone = stretch.active.sum(1) == 1
    for start, end, track in spans:
        frames = stretch.samples[start:end]
        clip = frames[alone[start:end]]
        clean_seconds = clip.size / SAMPLE_RATE
        if len(clip) < _SHORTEST_EMBEDDED:
            # A mixture must not shape a speaker's voice, but it still hints at who is in it.
            clip, clean_seconds = frames if len(frames) >= _SHORTEST_EMBEDDED else frames[:0], 0
        begins, ends = ((stretch.first_frame + frame) * FRAME_SECONDS for frame in (start, end))
        yield Subsegment(begins, ends, track, clean_seconds), clip.ravel()
