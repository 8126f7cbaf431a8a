"""Measure a request's audio, so that a fault or an excess is refused before any inference."""

import contextlib
import copy
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shared import cancellation, values
from shared.audio import decode
from shared.audio.crosstalk import without_crosstalk
from shared.audio.decode import AudioError, Block, EmptyAudioError, Samples
from shared.audio.joined import split_joined
from shared.audio.mixing import to_16k, to_mono_16k
from shared.audio.prefetch import prefetched
from shared.errors import TooLargeError

Source = Callable[[], Iterable[Block]]

_KEPT_VALUES = 4_000_000  # of a request. What is past this is decoded when its turn comes
_SHORT_SECONDS = 31  # whether such a file fits in one chunk depends on its exact length
_BLOCKS_AHEAD = 8  # of a second each
_ROUNDING_SECONDS = 1.0  # by which decoding may exceed what the packets said
_MOST_TRACKS_TRIED = 8
_MOST_SEPARATE_CHANNELS = 16
_LARGEST_SAMPLE = 2.0**32


@dataclass
class Recording:
    """For a long file, `seconds` is its packets' total until it has been decoded to its end."""

    seconds: float
    source: Source
    channels: int = 1
    other_tracks: Sequence[Callable[[], "Recording"]] = ()

    def tracks(self) -> Iterator["Recording"]:
        """This one, and then those of its file that could stand in for it."""
        yield self
        for read in self.other_tracks:
            try:
                track = read()
            except (AudioError, EmptyAudioError):
                continue
            yield track

    def check_separable(self) -> None:
        if self.channels > _MOST_SEPARATE_CHANNELS:
            allowed = f"mix for audio of more than {_MOST_SEPARATE_CHANNELS} channels"
            raise values.refusal("channels", allowed, "separate")

    def channel_blocks(self) -> Iterator[Samples]:
        """[samples, channels] at 16 kHz, each channel without the others' echo."""
        self.check_separable()

        def fitted(block: Block) -> Block:
            """A joined file's parts may have other counts. The last channel takes any extra."""
            if (count := block.frames.shape[1]) == self.channels:
                return block
            frames = np.pad(block.frames, ((0, 0), (0, max(0, self.channels - count))))
            return Block(np.add.reduceat(frames, np.arange(self.channels), axis=1), block.rate)

        return without_crosstalk(to_16k(map(fitted, cancellation.checked(self.source()))))

    def blocks(self) -> Iterator[Samples]:
        return to_mono_16k(cancellation.checked(self.source()))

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
    seconds, channels, kept = 0.0, 1, []
    for block in cancellation.checked(source()):
        frames, rate, _ = block
        channels = max(channels, frames.shape[1])
        seconds += len(frames) / rate
        allowance.spend(len(frames) / rate)
        _check_samples(frames)
        allowance.kept_values += frames.size
        if allowance.kept_values <= _KEPT_VALUES:
            kept.append(block)
    if not seconds:
        raise EmptyAudioError
    is_kept = allowance.kept_values <= _KEPT_VALUES
    return Recording(seconds, kept.copy if is_kept else source, channels)


def _read_track(parts: Sequence[bytes], track: int, allowance: _Allowance) -> Recording:
    seconds, read = (
        decode.packet_seconds(parts, track),
        functools.partial(decode.file_blocks, parts, track),
    )
    if seconds is None or seconds <= _SHORT_SECONDS:
        return _read_through(read, allowance)
    with contextlib.closing(read()) as blocks:
        if (first := next(blocks, None)) is None:
            raise EmptyAudioError
    allowance.spend(seconds)

    def source() -> Generator[Block, None, None]:
        """Packets can lie too, so the limit is held again as they are decoded."""
        decoded = 0.0
        for block in prefetched(read(in_ranges=True), _BLOCKS_AHEAD):
            _check_samples(block.frames)
            decoded += len(block.frames) / block.rate
            if decoded > recording.seconds + _ROUNDING_SECONDS:
                allowance.spend(decoded - recording.seconds)
                recording.seconds = decoded
            yield block
        recording.seconds = decoded

    recording = Recording(seconds, source, first.frames.shape[1])
    return recording


def _choose_tracks(tracks: Sequence[int], chosen: int | None) -> Sequence[int]:
    if chosen is None:
        return tracks[:_MOST_TRACKS_TRIED]
    if chosen not in tracks:
        allowed = f"below {len(tracks)}, the number of audio tracks in the file"
        raise values.refusal("audio_track", allowed, chosen)
    return [chosen]


def _read_file(content: bytes, chosen: int | None, allowance: _Allowance) -> Recording:
    parts, unspent = split_joined(content), copy.copy(allowance)
    tracks = list(_choose_tracks(decode.audio_tracks(content), chosen))
    while True:
        try:
            recording = _read_track(parts, tracks.pop(0), allowance)
            break
        except (AudioError, EmptyAudioError):
            if not tracks:
                raise
    # Another track takes this one's place, and so its share of the limit too.
    recording.other_tracks = [
        functools.partial(_read_track, parts, track, copy.copy(unspent)) for track in tracks
    ]
    return recording


def read_recordings(
    sources: Iterable[bytes | Source], max_seconds: float, track: int | None = None
) -> Iterator[Recording]:
    """Each source is a file's content, or gives blocks. A long file is not decoded here."""
    allowance = _Allowance(max_seconds)
    for source in sources:
        if isinstance(source, bytes):
            yield _read_file(source, track, allowance)
        else:
            _choose_tracks([0], track)
            yield _read_through(source, allowance)
