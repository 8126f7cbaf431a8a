"""Stitch the segmentation model's overlapping windows into tracks of speech.

The model numbers its three local speakers afresh in each window. A track follows one of them
from window to window, so it is one voice for some seconds, and may be another after a pause.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples

TRACKS = 3
WINDOW, WINDOW_FRAMES = 10 * SAMPLE_RATE, 589
FRAME = 270  # samples from one of the model's frames to the next
FRAME_SECONDS = FRAME / SAMPLE_RATE

_HOP_FRAMES = 296
_LEAD_IN = 360  # a frame sees 991 samples, so its own 270 begin this far into them
_PERMUTATIONS = [list(order) for order in itertools.permutations(range(TRACKS))]
# The model is surest in the middle of a window, where it hears both sides.
_TAPER = np.hanning(WINDOW_FRAMES + 2)[1:-1, None].astype(np.float32)


@dataclass(frozen=True)
class Stretch:
    """A part of the recording that no later window overlaps, so its tracks are final."""

    first_frame: int
    samples: Samples  # [frames, FRAME]
    active: np.ndarray  # [frames, TRACKS] of booleans


def _decide(activity: np.ndarray) -> np.ndarray:
    """Count the speakers first, so that doubt about which one speaks does not become silence."""
    ranks = np.argsort(np.argsort(-activity, axis=1), axis=1)
    return ranks < np.rint(activity.sum(1, keepdims=True))


class Stitcher:
    """Takes a recording in parts, and holds only what the next windows need."""

    def __init__(self, segment: Callable[[Sequence[Samples]], np.ndarray]) -> None:
        self._segment = segment
        self._first_frame = 0  # of all that is held
        self._samples = np.zeros(_LEAD_IN, np.float32)
        self._sums = np.zeros((0, TRACKS), np.float32)
        self._weights = np.zeros((0, 1), np.float32)
        self._next_window = 0

    def push(self, samples: Samples, *, last: bool) -> Stretch:
        self._samples = np.concatenate([self._samples, samples])
        frames = (len(self._samples) - _LEAD_IN) // FRAME
        whole = (len(self._samples) - WINDOW) // FRAME + 1
        starts = list(range(self._next_window, whole, _HOP_FRAMES))
        if last and frames > (starts[-1] + WINDOW_FRAMES if starts else len(self._sums)):
            starts.append(max(0, frames - WINDOW_FRAMES))  # it ends with the recording
        if starts:
            self._add_windows(starts)
            self._next_window = starts[-1] + _HOP_FRAMES
        # The recording's last window may begin anywhere after the latest one's start.
        return self._take(frames if last else max(0, self._next_window - _HOP_FRAMES))

    def _add_windows(self, starts: list[int]) -> None:
        growth = ((0, starts[-1] + WINDOW_FRAMES - len(self._sums)), (0, 0))
        self._sums, self._weights = np.pad(self._sums, growth), np.pad(self._weights, growth)
        windows = [self._samples[start * FRAME :][:WINDOW] for start in starts]
        padded = [np.pad(window, (0, WINDOW - len(window))) for window in windows]
        for start, activity in zip(starts, self._segment(padded), strict=True):
            frames = slice(start, start + WINDOW_FRAMES)
            weighted = activity * _TAPER
            agreement = self._sums[frames].T @ weighted
            order = max(_PERMUTATIONS, key=lambda order: agreement[:, order].trace())
            self._sums[frames] += weighted[:, order]
            self._weights[frames] += _TAPER

    def _take(self, frames: int) -> Stretch:
        stretch = Stretch(
            self._first_frame,
            self._samples[_LEAD_IN:][: frames * FRAME].reshape(frames, FRAME),
            _decide(self._sums[:frames] / self._weights[:frames]),
        )
        self._first_frame += frames
        self._next_window -= frames
        self._samples = self._samples[frames * FRAME :].copy()  # a view would keep it all alive
        self._sums, self._weights = self._sums[frames:], self._weights[frames:]
        return stretch
