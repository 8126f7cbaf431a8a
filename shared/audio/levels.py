"""Measure and even out loudness."""

import numpy as np

from shared.audio.decode import Samples
from shared.audio.silero import FRAME

_QUIET_PEAK, _LOUD_PEAK = 0.1, 2.0
_MOST_GAIN = 1000.0


def leveled(samples: Samples) -> Samples:
    """A copy, with very quiet or unscaled audio brought to an ordinary level."""
    peak, gain = float(np.abs(samples).max(initial=0)), 1.0
    if peak > _LOUD_PEAK:
        gain = 1 / peak
    elif 0 < peak < _QUIET_PEAK:
        gain = min(_MOST_GAIN, _QUIET_PEAK / peak)
    return samples * np.float32(gain)


def loudness(samples: Samples) -> Samples:
    """Each frame's root mean square."""
    frames = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)
    return np.sqrt(np.square(frames).mean(1))
