"""Bytes or arrays to 16 kHz mono, a block at a time so that memory stays bounded."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from shared.audio import SAMPLE_RATE
from shared.errors import RequestError, TooLargeError

Samples = NDArray[np.float32]
Block = tuple[Samples, int]  # [frames, channels] and their rate

LOWEST_RATE, HIGHEST_RATE = 4_000, 768_000

# No protocol has this name, so no file (a playlist, say) can make the decoder open another.
_SEALED = {"protocol_whitelist": "none"}
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told to skip them.
# From 19 it reads any tag, and the argument is gone.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
_OPPOSITE_PHASE = -0.5  # correlation
_BLOCK_VALUES = 2_000_000  # a second of 64 channels at the highest rate would be 25 times that
_KEPT_VALUES = 4_000_000  # anything longer is decoded again when its turn comes
_LARGEST_SAMPLE = 2.0**32


class EmptyAudioError(RequestError):
    def __init__(self) -> None:
        super().__init__("Invalid or empty audio file", parameter="inputs")


class AudioError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, parameter="inputs")


def _frames(content: bytes) -> Iterator[av.AudioFrame]:
    """Every frame that decodes. Damage is an error only if nothing does."""
    decoded, failure = False, None
    try:
        source = io.BytesIO(content)
        with av.open(source, "r", container_options=_SEALED, **_ANY_TAGS) as container:
            stream = container.streams.best("audio")
            if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
                raise AudioError("The file has no audio track that can be decoded")
            for packet in container.demux(stream):
                try:
                    for frame in stream.decode(packet):
                        decoded = True
                        yield frame
                except av.FFmpegError as error:
                    failure = error.strerror
    # PyAV raises built-in errors for a stream that appears midway, or a seek before the start.
    except (av.FFmpegError, IndexError, OSError, ValueError) as error:
        if isinstance(error, RequestError):
            raise
        failure = getattr(error, "strerror", None) or "it is damaged"
    if failure and not decoded:
        raise AudioError(f"The file cannot be decoded as audio: {failure}")


def file_blocks(content: bytes) -> Iterator[Block]:
    """About a second at a time. The rate and channels may change midway, as in joined files."""
    runs = itertools.groupby(
        _frames(content), lambda f: (f.rate, f.layout.nb_channels, f.layout.name, f.format.name)
    )
    for (rate, channels, *_), frames in runs:
        _check_rate(rate)
        converter = av.AudioResampler(format="flt", frame_size=_block_frames(rate, channels))
        try:
            for frame in itertools.chain(frames, [None]):
                for second in converter.resample(frame):
                    yield second.to_ndarray().reshape(second.samples, -1).astype(np.float32), rate
        except av.FFmpegError as error:
            raise AudioError(f"The file's samples cannot be read: {error.strerror}") from None


def array_blocks(frames: Samples, rate: int) -> Iterator[Block]:
    size = _block_frames(rate, frames.shape[1])
    for start in range(0, len(frames), size):
        yield frames[start : start + size], rate


def _block_frames(rate: int, channels: int) -> int:
    return min(rate, _BLOCK_VALUES // max(channels, 1))


def _check_rate(rate: int) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise AudioError(
            f"The sampling rate must be between {LOWEST_RATE} and {HIGHEST_RATE} Hz, got {rate}"
        )


def downmix(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Average the channels, first turning over any that would cancel the loudest."""
    covariance = np.zeros((1, 1))
    for block in blocks:
        channels = block.shape[1]
        if channels == 1:
            yield block[:, 0]
            continue
        # Remembering earlier blocks keeps the signs steady through pauses.
        covariance = covariance / 2 + np.einsum("ti,tj->ij", block, block, dtype=np.float64)
        power = covariance.diagonal()
        loudest = power.argmax()
        opposite = covariance[loudest] < _OPPOSITE_PHASE * np.sqrt(power * power[loudest])
        weights = np.where(opposite == opposite[0], 1, -1).astype(np.float32) / channels
        yield np.einsum("ti,i->t", block, weights)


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


@dataclass(frozen=True)
class Recording:
    """Audio that is known to decode and to be within the limit."""

    seconds: float
    source: Callable[[], Iterable[Block]]

    def blocks(self) -> Iterator[Samples]:
        return to_mono_16k(self.source())

    def samples(self) -> Samples:
        return np.concatenate(list(self.blocks()))


def read_recordings(
    sources: Iterable[Callable[[], Iterable[Block]]], max_seconds: float
) -> Iterator[Recording]:
    """Go through each once, so that a fault or an excess is refused before any inference."""
    total_seconds, values = 0.0, 0
    for source in sources:
        seconds = 0.0
        kept: list[Block] = []
        for frames, rate in source():
            seconds += len(frames) / rate
            if total_seconds + seconds > max_seconds:
                raise TooLargeError(
                    f"The audio is longer than the limit of {max_seconds:g} seconds a request",
                    parameter="inputs",
                )
            if not np.abs(frames).max(initial=0) < _LARGEST_SAMPLE:
                raise AudioError("The audio has samples that are NaN, infinite or out of range")
            values += frames.size
            if values <= _KEPT_VALUES:
                kept.append((frames, rate))
        if not seconds:
            raise EmptyAudioError
        total_seconds += seconds
        yield Recording(seconds, kept.copy if values <= _KEPT_VALUES else source)
