"""Measure a request's audio, so that a fault or an excess is refused before any inference."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shared.audio import decode
from shared.audio.decode import AudioError, Block, EmptyAudioError, Samples
from shared.errors import TooLargeError

Source = Callable[[], Iterable[Block]]

_KEPT_VALUES = 4_000_000  # of a request. What is past this is decoded when its turn comes
_SHORT_SECONDS = 31  # whether such a file fits in one chunk depends on its exact length
_ROUNDING_SECONDS = 1.0  # by which decoding may exceed what the packets said
_LARGEST_SAMPLE = 2.0**32


@dataclass
class Recording:
    """For a long file, `seconds` is its packets' total until it has been decoded to its end."""

    seconds: float
    source: Source

    def blocks(self) -> Iterator[Samples]:
        return decode.to_mono_16k(self.source())

    def samples(self) -> Samples:
        return np.concatenate(list(self.blocks()))


class _Allowance:
    def __init__(self, seconds: float) -> None:
        self._limit, self._spent = seconds, 0.0
        self.kept_values = 0

    def spend(self, seconds: float) -> None:
        self._spent += seconds
        if self._spent > self._limit:
            raise TooLargeError(
                f"The audio is longer than the limit of {self._limit:g} seconds a request",
                parameter="inputs",
            )


def _check_samples(frames: Samples) -> None:
    if not max(frames.max(initial=0), -frames.min(initial=0)) < _LARGEST_SAMPLE:
        raise AudioError("The audio has samples that are NaN, infinite or out of range")


def _read_through(source: Source, allowance: _Allowance) -> Recording:
    seconds, kept = 0.0, []
    for frames, rate in source():
        seconds += len(frames) / rate
        allowance.spend(len(frames) / rate)
        _check_samples(frames)
        allowance.kept_values += frames.size
        if allowance.kept_values <= _KEPT_VALUES:
            kept.append((frames, rate))
    if not seconds:
        raise EmptyAudioError
    return Recording(seconds, kept.copy if allowance.kept_values <= _KEPT_VALUES else source)


def _read_file(content: bytes, allowance: _Allowance) -> Recording:
    seconds = decode.packet_seconds(content)
    if seconds is None or seconds <= _SHORT_SECONDS:
        return _read_through(functools.partial(decode.file_blocks, content), allowance)
    with contextlib.closing(decode.file_blocks(content)) as blocks:
        if next(blocks, None) is None:
            raise EmptyAudioError
    allowance.spend(seconds)

    def source() -> Generator[Block, None, None]:
        """Packets can lie too, so the limit is held again as they are decoded."""
        decoded = 0.0
        for frames, rate in decode.file_blocks(content):
            _check_samples(frames)
            decoded += len(frames) / rate
            if decoded > recording.seconds + _ROUNDING_SECONDS:
                allowance.spend(decoded - recording.seconds)
                recording.seconds = decoded
            yield frames, rate
        recording.seconds = decoded

    recording = Recording(seconds, source)
    return recording


def read_recordings(sources: Iterable[bytes | Source], max_seconds: float) -> Iterator[Recording]:
    """Each source is a file's content, or gives blocks. A long file is not decoded here."""
    allowance = _Allowance(max_seconds)
    for source in sources:
        if isinstance(source, bytes):
            yield _read_file(source, allowance)
        else:
            yield _read_through(source, allowance)
