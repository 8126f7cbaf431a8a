"""Cut tracks of speech into short pieces, each with one voice, which is embedded once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.speakers.activity import FRAME_SECONDS, TRACKS, Stretch

# The segmentation model misses some changes between similar voices. Short pieces let the
# embeddings find those, but a shorter piece has a noisier embedding.
_LONGEST = round(3.0 / FRAME_SECONDS)
_SHORTEST_CUT = round(1.0 / FRAME_SECONDS)
_SHORTEST_EMBEDDED = round(0.25 / FRAME_SECONDS)
_QUIET_FRAMES = 7  # a cut goes where this many frames are quietest, so not into a plosive


@dataclass(frozen=True, eq=False)
class Piece:
    start: float
    end: float
    track: int
    embedding: np.ndarray  # a unit vector, or zeros if the piece is too short for one
    clean_seconds: float  # of what was embedded, in which nobody else speaks


def _runs(active: np.ndarray) -> list[list[int]]:
    edges = np.flatnonzero(np.diff(active, prepend=False, append=False))
    runs: list[list[int]] = edges.reshape(-1, 2).tolist()
    return runs


def _cuts(start: int, end: int, power: np.ndarray) -> Iterator[int]:
    yield start
    while end - start > _LONGEST:
        earliest, latest = start + _SHORTEST_CUT, min(start + _LONGEST, end - _SHORTEST_CUT)
        start = earliest + int(power[earliest:latest].argmin())
        yield start
    yield end


def find_pieces(stretch: Stretch, embed: Callable[[Sequence[Samples]], np.ndarray]) -> list[Piece]:
    """In order of their starts."""
    if not stretch.active.any():
        return []
    power = np.convolve(np.square(stretch.samples).mean(1), np.ones(_QUIET_FRAMES), "same")
    spans = sorted(
        (start, end, track)
        for track in range(TRACKS)
        for first, last in _runs(stretch.active[:, track])
        for start, end in itertools.pairwise(_cuts(first, last, power))
    )
    alone = stretch.active.sum(1) == 1
    clips, clean_seconds = [], []
    for start, end, _ in spans:
        frames = stretch.samples[start:end]
        clean = frames[alone[start:end]]
        clips.append(clean.ravel() if len(clean) >= _SHORTEST_EMBEDDED else clean[:0].ravel())
        clean_seconds.append(len(clips[-1]) / SAMPLE_RATE)
    offset = stretch.first_frame
    return [
        Piece((offset + start) * FRAME_SECONDS, (offset + end) * FRAME_SECONDS, track, *voice)
        for (start, end, track), *voice in zip(spans, embed(clips), clean_seconds, strict=True)
    ]
