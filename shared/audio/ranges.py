"""Decode a long stream's ranges side by side.

Threads that decode packet by packet spend their time on the GIL, and are slower than one. So a
range is copied into a small file of its own, which FFmpeg decodes a second at a time, without it.
"""

import contextlib
import io
import itertools
import tempfile
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av

from shared.audio.prefetch import prefetched, side_by_side
from shared.audio.timeline import JITTER_SECONDS, Timed

Frames = Iterable[Timed[av.AudioFrame]]

PYAV_VERSION = int(av.__version__.partition(".")[0])

_RANGE_SECONDS, _MOST_PACKETS = 30, 4000
# Their decoders forget all but the last few packets, which therefore run before a range.
_CODECS = ("aac", "ac3", "alac", "eac3", "flac", "libopus", "mp3", "opus", "vorbis")
_PREROLL_PACKETS = 16
_MOST_VALUES_A_SECOND = 6 * 48_000  # which bounds a range's memory
# Later versions would look for an encoder of the decoder's name.
_WITH_NO_ENCODER: dict[str, Any] = {"opaque": True} if PYAV_VERSION >= 15 else {}


@dataclass
class _Range:
    preroll: list[av.Packet]
    packets: list[av.Packet]
    # With these, it is decoded apart. The first and the last, which are trimmed, never are.
    file: bytes = b""
    start: float = 0.0
    seconds: float = 0.0


def is_divisible(stream: av.AudioStream) -> bool:
    context = stream.codec_context
    is_small = context.rate * context.layout.nb_channels <= _MOST_VALUES_A_SECOND
    return bool(stream.time_base and is_small and context.name.startswith(_CODECS))


def _as_file(stream: av.AudioStream, packets: list[av.Packet]) -> bytes:
    """A packet's time is its number in seconds, which tells the preroll's frames from the rest."""
    file, second = io.BytesIO(), Fraction(1)
    with av.open(file, "w", "nut") as container:
        copy = container.add_stream_from_template(stream, **_WITH_NO_ENCODER)
        for number, packet in enumerate(packets):
            own = av.Packet(packet)
            own.stream, own.time_base, own.pts, own.dts = copy, second, number, number
            container.mux_one(own)
    return file.getvalue()


def _ranges(stream: av.AudioStream, packets: Iterable[av.Packet]) -> Generator[_Range, None, None]:
    tick = float(stream.time_base or 0)
    current, length = _Range([], []), 0.0
    for packet in packets:
        if packet.size and (length >= _RANGE_SECONDS or len(current.packets) >= _MOST_PACKETS):
            first, end = current.packets[0].pts, packet.pts
            if current.preroll and first is not None and end is not None:
                current.start, current.seconds = first * tick, (end - first) * tick
                if current.seconds < 2 * _RANGE_SECONDS:
                    with contextlib.suppress(av.FFmpegError, ValueError):
                        current.file = _as_file(stream, current.preroll + current.packets)
            yield current
            current, length = _Range(current.packets[-_PREROLL_PACKETS:], []), 0.0
        current.packets.append(packet)
        length += (packet.duration or 0) * tick
    yield current


def _seconds_of(own: _Range, rate: int) -> Generator[av.AudioFrame, None, None]:
    """Through the lavfi device, since PyAV's own filter graphs wait for the garbage collector."""
    with tempfile.TemporaryFile() as file:
        file.write(own.file)
        file.seek(0)
        filters = (
            f"amovie=/dev/fd/{file.fileno()}:f=nut",
            f"aselect='gte(t,{len(own.preroll) - 0.5})'",
            f"asetnsamples=n={rate}:p=0",
            "aformat=flt",
        )
        with av.open(",".join(filters), "r", "lavfi", {"probesize": "32"}) as container:
            yield from container.decode(audio=0)


def _decode_apart(own: _Range, rate: int) -> Frames | None:
    """None if it is damaged, changes its format, or is not as long as its timestamps say."""
    if not own.file:
        return None
    timed, seconds = [], 0.0
    try:
        for frame in itertools.islice(_seconds_of(own, rate), 4 * _RANGE_SECONDS):
            timed.append((own.start + seconds, frame.samples / frame.rate, frame))
            seconds += frame.samples / frame.rate
    except (av.FFmpegError, OSError):
        return None
    return timed if abs(seconds - own.seconds) < JITTER_SECONDS / 2 else None


def frames_by_range(
    stream: av.AudioStream, packets: Iterable[av.Packet], decode: Callable[[av.Packet], Frames]
) -> Frames:
    """`decode` is the stream's own decoder, which takes the ranges that cannot be decoded apart."""
    rate, follows = stream.codec_context.rate, True
    ranges = prefetched(_ranges(stream, packets), 1)
    decoded = side_by_side(lambda one: (one, _decode_apart(one, rate)), ranges)
    with contextlib.closing(decoded):
        for own, frames in decoded:
            for packet in own.preroll if frames is None and not follows else ():
                list(decode(packet))
            follows = frames is None
            yield from frames or itertools.chain.from_iterable(map(decode, own.packets))
