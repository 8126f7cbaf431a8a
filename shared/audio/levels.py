"""Measure and even out loudness."""

import numpy as np

from shared.audio import cuts
from shared.audio.decode import Samples
from shared.audio.silero import FRAME

_QUIET_PEAK, _LOUD_PEAK = 0.1, 2.0
_MOST_GAIN = 1000.0
_FAINT, _RAISED = 0.1, 0.3  # of the peak: where a speaker is too quiet, and is brought to
# In frames: the least speech in a faint stretch, and the fade that leaves its neighbours alone.
_LEAST_FAINT_SPEECH, _FADE = 12, 4


def leveled(samples: Samples) -> Samples:
    """A copy, with very quiet or unscaled audio brought to an ordinary level."""
    peak, gain = float(np.abs(samples).max(initial=0)), 1.0
    if peak > _LOUD_PEAK:
        gain = 1 / peak
    elif 0 < peak < _QUIET_PEAK:
        gain = min(_MOST_GAIN, _QUIET_PEAK / peak)
    return samples * np.float32(gain)


def _frames(samples: Samples) -> Samples:
    return np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)


def evened(samples: Samples, voice: Samples | None = None) -> Samples:
    """`leveled`, with quiet speech raised towards the rest. A model takes it for background.

    Without `voice`, each frame's probability of speech, every long quiet stretch is raised.
    """
    samples = leveled(samples)
    peaks = np.abs(_frames(samples)).max(1, initial=1e-9)
    loudest, gains = peaks.max(initial=0), np.ones(len(peaks), np.float32)
    for start, end in cuts.runs(peaks < _FAINT * loudest):
        inside = slice(start + _FADE, max(0, end - _FADE))
        spoken = peaks[inside] if voice is None else peaks[inside][voice[inside] >= cuts.SPEECH]
        if len(spoken) >= _LEAST_FAINT_SPEECH * (2 if voice is None else 1):
            gain = min(_MOST_GAIN, _RAISED * loudest / np.quantile(spoken, 0.9))
            edges = [start, start + _FADE, end - _FADE - 1, end - 1]
            faded = gain ** np.interp(np.arange(start, end), edges, [0, 1, 1, 0])
            gains[start:end] = np.minimum(faded, loudest / peaks[start:end])
    if (gains > 1).any():
        samples *= np.interp(np.arange(len(samples)) / FRAME - 0.5, np.arange(len(gains)), gains)
    return samples


def loudness(samples: Samples) -> Samples:
    """Each frame's root mean square."""
    return np.sqrt(np.square(_frames(samples)).mean(1))
