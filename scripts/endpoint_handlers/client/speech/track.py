"""A recording's audio as the model hears it, and the places where it may be cut."""

import functools
import io
import itertools
import math
import tempfile
import wave
from collections.abc import Iterable
from dataclasses import dataclass

import av
import numpy as np

from shared.audio import SAMPLE_RATE
from shared.audio.chunks import Chunker
from shared.audio.decode import Samples, array_blocks
from shared.audio.recordings import Recording

Piece = tuple[int, ...]  # the sample at which it starts, each cut inside it, and its end

CHUNK_SECONDS = 30

_CHUNK_SAMPLES = CHUNK_SECONDS * SAMPLE_RATE
_QUIET_PEAK = 2**-6  # under which 16 bits would be too coarse


def seconds_of(piece: Piece) -> float:
    return (piece[-1] - piece[0]) / SAMPLE_RATE


def divided(piece: Piece, seconds: float) -> list[Piece]:
    """Parts of about equal length, and of about `seconds` at most where the cuts allow."""
    count = math.ceil(seconds_of(piece) / seconds)
    ideal = np.linspace(piece[0], piece[-1], count + 1)[1:-1]
    inner = np.array(piece[1:-1])
    places = {1 + int(np.abs(inner - one).argmin()) for one in ideal if len(inner)}
    return [piece[a : b + 1] for a, b in itertools.pairwise([0, *sorted(places), len(piece) - 1])]


@dataclass(frozen=True)
class Track:
    frames: Samples  # [samples, channels] at 16 kHz

    @classmethod
    def decode(cls, recording: Recording, *, separate: bool) -> "Track":
        """Of a file's tracks, the first that has speech, as an endpoint would choose."""
        first = None
        for one in recording.tracks():
            mono = (block[:, None] for block in one.blocks())
            track = cls.spooled(one.channel_blocks() if separate else mono)
            if not recording.other_tracks or track.chunk_starts:
                return track
            first = first or track
        assert first
        return first

    @classmethod
    def spooled(cls, blocks: Iterable[Samples]) -> "Track":
        """On disk, since an hour takes 230 MB."""
        with tempfile.TemporaryFile() as file:
            for block in blocks:
                file.write(block.astype(np.float32, copy=False).tobytes())
            file.flush()
            return cls(np.memmap(file, np.float32, "r").reshape(-1, block.shape[1]))

    @property
    def seconds(self) -> float:
        return len(self.frames) / SAMPLE_RATE

    @functools.cached_property
    def chunk_starts(self) -> list[int]:
        source = functools.partial(array_blocks, self.frames, SAMPLE_RATE)
        return [chunk.start for chunk in Chunker().chunks(Recording(self.seconds, source))]

    @property
    def whole(self) -> Piece:
        """Its cuts are those that an endpoint would make, so pieces give much the same words.

        A long stretch without speech gets cuts too, and is sent, since `chunking_strategy` may
        find speech in it.
        """
        bounds = itertools.pairwise([0, *self.chunk_starts[1:], len(self.frames)])
        cuts = (range(a, max(a + 1, b - _CHUNK_SAMPLES), _CHUNK_SAMPLES) for a, b in bounds)
        return *itertools.chain(*cuts), len(self.frames)

    def encode(self, start: int = 0, end: int | None = None) -> bytes:
        """Lossless: FLAC, or WAV for more than two channels, whose order a layout could change."""
        frames, file = self.frames[start:end], io.BytesIO()
        peak, channels = max(float(frames.max()), -float(frames.min())), frames.shape[1]
        kind = np.dtype(np.int32 if peak < _QUIET_PEAK else np.int16)
        full = 2 ** (8 * kind.itemsize - 1) - 1
        blocks = (
            np.rint(block.frames * ((full + 1) / max(1, peak))).clip(max=full).astype(kind)
            for block in array_blocks(frames, SAMPLE_RATE)
        )
        if channels > 2:
            with wave.open(file, "wb") as wav:
                wav.setparams((channels, kind.itemsize, SAMPLE_RATE, 0, "NONE", ""))
                for block in blocks:
                    wav.writeframes(block.tobytes())
            return file.getvalue()
        layout, format = ("mono", "stereo")[channels - 1], f"s{8 * kind.itemsize}"
        with av.open(file, "w", format="flac") as output:
            stream = output.add_stream("flac", rate=SAMPLE_RATE, layout=layout, format=format)
            for block in blocks:
                frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), format, layout)
                frame.rate = SAMPLE_RATE
                output.mux(stream.encode(frame))
            output.mux(stream.encode(None))
        return file.getvalue()
