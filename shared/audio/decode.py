"""Files and arrays as samples, a block at a time so that memory stays bounded."""

import contextlib
import functools
import io
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from shared.audio.ranges import PYAV_VERSION, Frames, frames_by_range, is_divisible
from shared.audio.timeline import LONGEST_HOLE_SECONDS, Timed, with_silences
from shared.errors import RequestError

Samples = NDArray[np.float32]

LOWEST_RATE, HIGHEST_RATE = 4_000, 768_000

# No protocol has this name, so no file (a playlist, say) can make the decoder open another.
_SEALED = {"protocol_whitelist": "none"}
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told to skip them.
# From 19 it reads any tag, and the argument is gone.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if PYAV_VERSION < 19 else {}
_BLOCK_VALUES = 2_000_000  # a second of 64 channels at the highest rate would be 25 times that
# These store floats as they are, so only decoding them shows whether one is NaN.
_FLOAT_CODECS = ("pcm_f", "wavpack", "als")
# These store no timestamps. FFmpeg's estimates go wrong where the sampling rate changes.
_UNTIMED_FORMATS = frozenset({"aac", "ac3", "amr", "eac3", "loas", "mp3", "wav"})
_NO_TRACK = "The file has no audio track that can be decoded"
# PyAV raises built-in errors for a stream that appears midway, or a seek before the start.
_DAMAGE = (av.FFmpegError, IndexError, OSError, ValueError)


class Block(NamedTuple):
    frames: Samples  # [frames, channels]
    rate: int
    centre: int | None = None  # the front centre channel, where films put their dialogue


class EmptyAudioError(RequestError):
    def __init__(self) -> None:
        super().__init__("Invalid or empty audio file", parameter="inputs")


class AudioError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, parameter="inputs")


def _open(part: bytes) -> InputContainer:
    return av.open(io.BytesIO(part), "r", container_options=_SEALED, **_ANY_TAGS)


def audio_tracks(content: bytes) -> list[int]:
    """Their numbers among the file's audio tracks, from the default one on."""
    with _damage_refused(), _open(content) as container:
        streams, best = container.streams.audio, container.streams.best("audio")
        if not isinstance(best, av.AudioStream):
            raise AudioError(_NO_TRACK)
        first = streams.index(best)
        return [(first + number) % len(streams) for number in range(len(streams))]


def _refusal(error: Exception) -> AudioError:
    cause = getattr(error, "strerror", None) or "it is damaged"
    return AudioError(f"The file cannot be decoded as audio: {cause}")


@contextlib.contextmanager
def _damage_refused() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except _DAMAGE as error:
        raise _refusal(error) from None


@contextlib.contextmanager
def _audio_stream(part: bytes, track: int) -> Iterator[tuple[InputContainer, av.AudioStream]]:
    with _damage_refused(), _open(part) as container:
        streams = container.streams.audio
        if track >= len(streams) or streams[track].codec_context is None:
            raise AudioError(_NO_TRACK)
        yield container, streams[track]


def _origin(container: InputContainer) -> float | None:
    """The timestamp that a player shows as 0:00. None where timestamps are only estimates."""
    if container.format.name in _UNTIMED_FORMATS:
        return None
    return (container.start_time or 0) / av.time_base


def _part_seconds(part: bytes, track: int) -> float | None:
    with _audio_stream(part, track) as (container, stream):
        if stream.codec_context.name.startswith(_FLOAT_CODECS) or not stream.time_base:
            return None
        tick, unknown = float(stream.time_base), False

        def timed() -> Iterator[Timed[None]]:
            nonlocal unknown
            for packet in container.demux(stream):
                if duration := packet.duration:
                    yield None if (pts := packet.pts) is None else pts * tick, duration * tick, None
                elif unknown := bool(packet.size):
                    return

        total = sum(
            # In MP4 a hole is part of the packet before it, and so is a wild timestamp.
            silence + (seconds if seconds <= LONGEST_HOLE_SECONDS else 0)
            for silence, seconds, _ in with_silences(timed(), _origin(container))
        )
        return None if unknown else total


def packet_seconds(parts: Sequence[bytes], track: int) -> float | None:
    """The length by the packets' times, since headers lie. None if only decoding can tell."""
    try:
        lengths = [_part_seconds(part, track) for part in parts]
    except AudioError:
        return None
    return None if None in lengths else sum(filter(None, lengths))


def _frames(
    parts: Sequence[bytes], track: int, in_ranges: bool
) -> Iterator[tuple[float, av.AudioFrame]]:
    """Every frame that decodes, after its seconds of silence. Damage is an error if none does."""
    decoded, failure = False, None

    def packets(container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet]:
        nonlocal failure
        try:
            with _damage_refused():
                yield from container.demux(stream)
        except AudioError as error:
            failure = error

    def timed(container: InputContainer, stream: av.AudioStream) -> Generator[Any, None, None]:
        tick = float(stream.time_base or 0)

        def decode(packet: av.Packet) -> Frames:
            nonlocal failure
            try:
                for frame in stream.decode(packet):
                    time = None if (pts := frame.pts) is None else pts * tick
                    yield time, frame.samples / (frame.rate or 1), frame
            except _DAMAGE as error:
                failure = _refusal(error)

        if in_ranges and is_divisible(stream):
            yield from frames_by_range(stream, packets(container, stream), decode)
        else:
            yield from itertools.chain.from_iterable(map(decode, packets(container, stream)))

    for part in parts:
        try:
            with (
                _audio_stream(part, track) as (container, stream),
                contextlib.closing(timed(container, stream)) as frames,  # before its container is
            ):
                for silence, _, frame in with_silences(frames, _origin(container)):
                    decoded = True
                    yield silence, frame
        except AudioError as error:
            failure = error
    if failure and not decoded:
        raise failure


def _form(frame: av.AudioFrame) -> tuple[int, int, str, str]:
    layout = frame.layout
    return frame.rate, layout.nb_channels, layout.name, frame.format.name


@functools.lru_cache(maxsize=64)
def _centre(layout: str) -> int | None:
    try:
        return [channel.name for channel in av.AudioLayout(layout).channels].index("FC")
    except ValueError:
        return None


def _join(frames: Iterable[av.AudioFrame], size: int) -> Iterator[av.AudioFrame]:
    """Frames of `size` samples, since converting each small one costs as much as decoding it."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # or the queue refuses a gap
        if frame.samples == size:
            yield from filter(None, (queue.read(), frame))
            continue
        queue.write(frame)
        while queue.samples >= size and (joined := queue.read(size)):
            yield joined
    if rest := queue.read():
        yield rest


def file_blocks(
    parts: Sequence[bytes], track: int, *, in_ranges: bool = False
) -> Generator[Block, None, None]:
    """About a second at a time. The rate and channels may change midway, as in joined files.

    Holes are filled with silence, so a sample's place among them is its time in a player.
    """
    latest = 0, 0.0  # how many holes there have been, and the last one's seconds

    def run_of(placed: tuple[float, av.AudioFrame]) -> tuple[Any, ...]:
        nonlocal latest
        if placed[0]:
            latest = latest[0] + 1, placed[0]
        return latest, _form(placed[1])

    filled, placed = 0, _frames(parts, track, in_ranges)
    for ((holes, seconds), form), run in itertools.groupby(placed, run_of):
        (rate, channels, layout, _), frames = form, (frame for _, frame in run)
        _check_rate(rate)
        if holes > filled:
            filled, shape = holes, (round(seconds * rate), channels)
            yield from array_blocks(np.broadcast_to(np.float32(0), shape), rate)
        converter = av.AudioResampler(format="flt")
        try:
            for joined in itertools.chain(_join(frames, _block_frames(rate, channels)), [None]):
                for second in converter.resample(joined):
                    samples = second.to_ndarray().reshape(second.samples, -1)
                    yield Block(samples.astype(np.float32, copy=False), rate, _centre(layout))
        except av.FFmpegError as error:
            raise AudioError(f"The file's samples cannot be read: {error.strerror}") from None


def array_blocks(frames: Samples, rate: int) -> Iterator[Block]:
    size = _block_frames(rate, frames.shape[1])
    for start in range(0, len(frames), size):
        yield Block(frames[start : start + size], rate)


def _block_frames(rate: int, channels: int) -> int:
    return min(rate, _BLOCK_VALUES // max(channels, 1))


def _check_rate(rate: int) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise AudioError(
            f"The sampling rate must be between {LOWEST_RATE} and {HIGHEST_RATE} Hz, got {rate}"
        )
