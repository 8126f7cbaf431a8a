"""Silence a channel where it holds only a faint copy of the others, such as a call's echo."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.audio.windows import with_context

_WINDOW, _HOP = 512, 128
_TAPER = np.hanning(_WINDOW).astype(np.float32)
_BAND = slice(10, 109)  # 300 to 3,400 Hz, which every telephone carries
_EARLIEST, _LATEST = -8, 64  # hops by which a copy may follow its source, up to half a second
_STRETCH = 41  # hops that are judged together, a third of a second
_CONTEXT = (_LATEST + _STRETCH) * _HOP + _WINDOW
_BLOCK = 4 * SAMPLE_RATE
_FAINT = 0.25  # of the source's power
# The cosine between two spectrograms. Two people who speak at once stay well below this.
_ALIKE = 0.75


def _spectra(samples: Samples) -> np.ndarray:
    """From [samples, channels] to [channels, hops, frequencies]."""
    padded = np.pad(samples.T, ((0, 0), (_WINDOW // 2,) * 2))
    frames = sliding_window_view(padded, _WINDOW, axis=1)[:, ::_HOP]
    # Tilted upwards, or the first harmonics alone would decide.
    tilt = np.arange(_WINDOW // 2 + 1, dtype=np.float32)[_BAND]
    return np.stack([np.fft.rfft(one * _TAPER)[:, _BAND] * tilt for one in frames])


def _over_stretch(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((_STRETCH // 2 + 1, _STRETCH // 2), (0, 0)))
    running = padded.cumsum(0, dtype=np.float64)
    sums: np.ndarray = running[_STRETCH:] - running[:-_STRETCH]
    return sums


def _is_copy(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each hop. Magnitudes are compared, since codecs and rooms do not keep the waveform."""
    heard, source = np.abs(own), np.pad(np.abs(others), ((_LATEST, -_EARLIEST), (0, 0)))
    delays = _LATEST - _EARLIEST + 1
    shared = _over_stretch((heard[:, None] @ sliding_window_view(source, delays, axis=0))[:, 0])
    power = _over_stretch(np.square(heard).sum(1, keepdims=True))
    source_power = _over_stretch(sliding_window_view(np.square(source).sum(1), delays))
    is_alike = np.square(shared) > _ALIKE**2 * power * source_power
    is_copy: np.ndarray = (is_alike & (power < _FAINT * source_power)).any(1)
    return is_copy


def without_crosstalk(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Each block is [samples, channels] at 16 kHz."""
    for samples, core in with_context(blocks, _BLOCK, _CONTEXT):
        hops, spectra = np.arange(len(samples))[core] / _HOP, _spectra(samples)
        everyone = spectra.sum(0)
        kept = (~_is_copy(own, everyone - own) for own in spectra)
        gains = np.stack([np.interp(hops, np.arange(len(one)), one) for one in kept], 1)
        yield samples[core] * gains.astype(np.float32)
