"""Bytes or arrays to 16 kHz mono, a block at a time so that memory stays bounded."""

import contextlib
import io
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from shared.audio import SAMPLE_RATE
from shared.errors import RequestError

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
_PHASE_STRIDE = 7  # the correlation needs only some of the samples
_BLOCK_VALUES = 2_000_000  # a second of 64 channels at the highest rate would be 25 times that
# These store floats as they are, so only decoding them shows whether one is NaN.
_FLOAT_CODECS = ("pcm_f", "wavpack", "als")
# PyAV raises built-in errors for a stream that appears midway, or a seek before the start.
_DAMAGE = (av.FFmpegError, IndexError, OSError, ValueError)


class EmptyAudioError(RequestError):
    def __init__(self) -> None:
        super().__init__("Invalid or empty audio file", parameter="inputs")


class AudioError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, parameter="inputs")


@contextlib.contextmanager
def _audio_stream(content: bytes) -> Iterator[tuple[av.AudioStream, Iterator[av.Packet]]]:
    with av.open(io.BytesIO(content), "r", container_options=_SEALED, **_ANY_TAGS) as container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
            raise AudioError("The file has no audio track that can be decoded")
        yield stream, container.demux(stream)


def packet_seconds(content: bytes) -> float | None:
    """The length by the packets' durations, since headers lie. None if only decoding can tell."""
    try:
        with _audio_stream(content) as (stream, packets):
            if stream.codec_context.name.startswith(_FLOAT_CODECS) or not stream.time_base:
                return None
            total = 0
            for packet in packets:
                if not (duration := packet.duration) and packet.size:
                    return None
                total += duration or 0
            return float(total * stream.time_base)
    except _DAMAGE:
        return None


def _frames(content: bytes) -> Iterator[av.AudioFrame]:
    """Every frame that decodes. Damage is an error only if nothing does."""
    decoded, failure = False, None
    try:
        with _audio_stream(content) as (stream, packets):
            for packet in packets:
                try:
                    for frame in stream.decode(packet):
                        decoded = True
                        yield frame
                except av.FFmpegError as error:
                    failure = error.strerror
    except _DAMAGE as error:
        if isinstance(error, RequestError):
            raise
        failure = getattr(error, "strerror", None) or "it is damaged"
    if failure and not decoded:
        raise AudioError(f"The file cannot be decoded as audio: {failure}")


def _form(frame: av.AudioFrame) -> tuple[int, int, str, str]:
    layout = frame.layout
    return frame.rate, layout.nb_channels, layout.name, frame.format.name


def _join(frames: Iterable[av.AudioFrame], size: int) -> Iterator[av.AudioFrame]:
    """Frames of `size` samples, since converting each small one costs as much as decoding it."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # or the queue refuses a gap
        queue.write(frame)
        while queue.samples >= size and (joined := queue.read(size)):
            yield joined
    if rest := queue.read():
        yield rest


def file_blocks(content: bytes) -> Generator[Block, None, None]:
    """About a second at a time. The rate and channels may change midway, as in joined files."""
    for (rate, channels, *_), frames in itertools.groupby(_frames(content), _form):
        _check_rate(rate)
        converter = av.AudioResampler(format="flt")
        try:
            for joined in itertools.chain(_join(frames, _block_frames(rate, channels)), [None]):
                for second in converter.resample(joined):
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
