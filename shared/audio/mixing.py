"""Blocks of any rate and channels to 16 kHz mono."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import soxr

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Block, Samples

_OPPOSITE_PHASE = -0.5  # correlation
_PHASE_STRIDE = 7  # the correlation needs only some of the samples


def downmix(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Average the channels, first turning over any that would cancel the loudest."""
    covariance = np.zeros((1, 1))
    for block in blocks:
        channels = block.shape[1]
        if channels == 1:
            yield block[:, 0]
            continue
        # Remembering earlier blocks keeps the signs steady through pauses.
        some = block[::_PHASE_STRIDE].T.astype(np.float64, order="C")
        covariance = covariance / 2 + np.einsum("it,jt->ij", some, some)
        power = covariance.diagonal()
        loudest = power.argmax()
        opposite = covariance[loudest] < _OPPOSITE_PHASE * np.sqrt(power * power[loudest])
        weights = np.where(opposite == opposite[0], 1, -1).astype(np.float32) / channels
        mono = block[:, 0] * weights[0]
        for channel in range(1, channels):
            mono += block[:, channel] * weights[channel]
        yield mono


def to_mono_16k(blocks: Iterable[Block]) -> Iterator[Samples]:
    for (rate, _), run in itertools.groupby(blocks, lambda block: (block[1], block[0].shape[1])):
        mono = downmix(frames for frames, _ in run)
        if rate == SAMPLE_RATE:
            yield from mono
            continue
        resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1, dtype="float32")
        for samples in mono:
            yield resampler.resample_chunk(np.ascontiguousarray(samples))
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
