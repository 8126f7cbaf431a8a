"""Blocks of any rate and channels to 16 kHz mono."""

import importlib.util
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import soxr

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Block, Samples
from shared.audio.levels import leveled
from shared.audio.prefetch import audio_threads
from shared.audio.silero import Listener, load_model

_ALIKE = 0.5  # correlation, of either sign
_CORRELATION_STRIDE = 7  # the correlation needs only some of the samples
_SPEECH, _SPEECH_FRAMES = 0.7, 4  # a channel speaks in a block with this many frames over that
# Neither is 0, in case the voice detector has missed someone.
_WITHOUT_SPEECH, _BESIDE_DIALOGUE = 0.05, 0.2


def _correlations(blocks: Iterable[Block]) -> Iterator[tuple[Block, np.ndarray]]:
    """Each block, with how alike each of its channels is to the loudest."""
    covariance = np.zeros((1, 1))
    for block in blocks:
        # Remembering earlier blocks keeps the answer steady through pauses.
        some = block.frames[::_CORRELATION_STRIDE].T.astype(np.float64, order="C")
        covariance = covariance / 2 + np.einsum("it,jt->ij", some, some)
        power = covariance.diagonal()
        loudest = power.argmax()
        yield block, covariance[loudest] / np.sqrt(power * power[loudest]).clip(1e-30)


def _speaks(listener: Listener, samples: Samples, rate: int) -> bool:
    if not samples.any():
        return False
    heard = soxr.resample(np.ascontiguousarray(samples), rate, SAMPLE_RATE, "LQ")
    return bool(len(heard) and (listener.listen(leveled(heard)) > _SPEECH).sum() >= _SPEECH_FRAMES)


def _with_speech(blocks: Iterable[Block]) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
    """Each block, its channels' signs, and which of them hold speech."""
    listeners: defaultdict[int, Listener] = defaultdict(lambda: Listener(load_model()))
    can_listen = importlib.util.find_spec("onnxruntime")  # a user's own folder need not require it
    with audio_threads() as pool:
        for block, alike in _correlations(blocks):
            opposite, speaks = alike < -_ALIKE, np.ones(len(alike), bool)
            if can_listen and np.abs(alike).min() < _ALIKE:  # ordinary stereo needs no listening
                each = [listeners[number] for number in range(len(alike))]
                speaks[:] = [*pool.map(_speaks, each, block.frames.T, itertools.repeat(block.rate))]
            yield block, np.where(opposite == opposite[0], 1, -1), speaks


def _gains(speaks: np.ndarray, centre: int | None) -> np.ndarray:
    gains = np.where(speaks, 1, _WITHOUT_SPEECH)
    if centre is not None and speaks[centre]:
        # What the detector hears in the other channels is then mostly singing, or an echo.
        gains = np.minimum(gains, _BESIDE_DIALOGUE)
        gains[centre] = 1
    return gains


def downmix(blocks: Iterable[Block]) -> Iterator[Samples]:
    """Average the channels, with those that hold no speech turned down.

    One that would cancel the loudest is turned over. While nobody speaks, the gains stay.
    """
    gains, before = None, np.zeros(1, bool)
    for now, ahead in itertools.pairwise(itertools.chain(_with_speech(blocks), [None])):
        assert now
        (block, signs, speaks), after = now, ahead[2] if ahead else False
        # A word may begin at the very end of a block, or end at the start of the next.
        near, before = before | speaks | after, speaks
        if near.any() or gains is None:
            gains = _gains(near if near.any() else ~near, block.centre)
        weights = (signs * gains / len(gains)).astype(np.float32)
        mono = block.frames[:, 0] * weights[0]
        for channel in range(1, len(weights)):
            mono += block.frames[:, channel] * weights[channel]
        yield mono


def _resampled(blocks: Iterable[Samples], rate: int, channels: int) -> Iterator[Samples]:
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, channels, dtype="float32")
    for samples in blocks:
        yield resampler.resample_chunk(np.ascontiguousarray(samples))
    yield resampler.resample_chunk(samples[:0], last=True)


def _runs(blocks: Iterable[Block]) -> Iterator[tuple[tuple[int, int], Iterator[Block]]]:
    return itertools.groupby(blocks, lambda block: (block.rate, block.frames.shape[1]))


def to_16k(blocks: Iterable[Block]) -> Iterator[Samples]:
    for (rate, channels), run in _runs(blocks):
        yield from _resampled((block.frames for block in run), rate, channels)


def to_mono_16k(blocks: Iterable[Block]) -> Iterator[Samples]:
    for (rate, channels), run in _runs(blocks):
        mono = downmix(run) if channels > 1 else (block.frames[:, 0] for block in run)
        yield from _resampled(mono, rate, 1)
