"""Measure and even out loudness."""

import numpy as np

from shared.audio import cuts
from shared.audio.decode import Samples
from shared.audio.silero import FRAME, framed

_QUIET_PEAK, _LOUD_PEAK = 0.1, 2.0
_MOST_GAIN = 1000.0
_FAINT, _RAISED = 0.1, 0.3  # of the peak: where a speaker is too quiet, and is brought to
# In frames: the least speech in a faint stretch, and the fade that leaves its neighbours alone.
_LEAST_FAINT_SPEECH, _FADE = 12, 4


def _gain_for(peak: float) -> np.float32:
    if peak > _LOUD_PEAK:
        return np.float32(1 / peak)
    return np.float32(min(_MOST_GAIN, _QUIET_PEAK / peak) if 0 < peak < _QUIET_PEAK else 1)


def leveled(samples: Samples) -> Samples:
    """A copy, with very quiet or unscaled audio brought to an ordinary level."""
    return samples * _gain_for(float(np.abs(samples).max(initial=0)))


def evened(samples: Samples, voice: Samples | None = None) -> Samples:
    """`leveled`, with quiet speech raised towards the rest. A model takes it for background.

    Without `voice`, each frame's probability of speech, every long quiet stretch is raised.
    """
    peaks = np.abs(framed(samples)).max(1, initial=0)
    level = _gain_for(float(peaks.max(initial=0)))
    samples, peaks = samples * level, np.maximum(peaks * level, 1e-9)
    loudest, gains = peaks.max(initial=0), np.ones(len(peaks), np.float32)
    for start, end in cuts.runs(peaks < _FAINT * loudest):
        inside = slice(start + _FADE, max(0, end - _FADE))
        spoken = peaks[inside] if voice is None else peaks[inside][voice[inside] >= cuts.SPEECH]
        if len(spoken) >= _LEAST_FAINT_SPEECH * (2 if voice is None else 1):
            gain = min(_MOST_GAIN, _RAISED * loudest / np.quantile(spoken, 0.9))
            corners = [start, start + _FADE, end - _FADE - 1, end - 1]
            faded = gain ** np.interp(np.arange(start, end), corners, [0, 1, 1, 0])
            gains[start:end] = np.minimum(faded, loudest / peaks[start:end])
    if (gains > 1).any():
        # From each frame's middle to the next one's, the gain changes in a straight line.
        edges, ramp = np.pad(gains, 1, mode="edge"), np.arange(FRAME, dtype=np.float32) / FRAME
        lines = edges[:-1, None] + np.diff(edges)[:, None] * ramp
        samples *= lines.ravel()[FRAME // 2 :][: len(samples)]
    return samples


def loudness(samples: Samples) -> Samples:
    """Each frame's root mean square."""
    frames = framed(samples)
    return np.sqrt(np.einsum("ft,ft->f", frames, frames) / FRAME)
