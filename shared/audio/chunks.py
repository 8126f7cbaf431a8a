"""Walk a recording and give its speech as chunks that a model can take whole."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shared.audio import SAMPLE_RATE, cuts
from shared.audio.cuts import DEFAULT_CUTTING, FRAME_SECONDS, Cutting
from shared.audio.decode import Samples
from shared.audio.levels import evened, leveled, loudness
from shared.audio.prefetch import prefetched
from shared.audio.recordings import Recording
from shared.audio.silero import FRAME, Listener, load_model
from shared.audio.windows import with_context

CHUNK_SECONDS = 30
_CHUNK_SAMPLES = CHUNK_SECONDS * SAMPLE_RATE
_LISTENING_BLOCK = 128 * FRAME  # each gets a gain of its own, so a quiet speaker is heard too
_BLOCKS_AHEAD = 8  # about a chunk, which is decoded while the voice detector works


def _nothing() -> Samples:
    return np.zeros(0, np.float32)


@dataclass(eq=False)
class Chunk:
    start: int  # the sample of the recording at which it begins
    samples: Samples
    voice: Samples = field(default_factory=_nothing)  # each frame's probability of speech
    encoded: Any = field(default=None, repr=False)  # an engine's, so that a retry need not encode

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def offset(self) -> float:
        return self.start / SAMPLE_RATE

    def speech(self) -> list[tuple[float, float]]:
        """When there is speech, in seconds from the chunk's start."""
        spans = cuts.speech_spans(self.voice)
        return [(a * FRAME_SECONDS, min(b * FRAME_SECONDS, self.seconds)) for a, b in spans]

    def speech_seconds(self) -> float:
        return sum(end - start for start, end in self.speech())

    def halves(self) -> tuple["Chunk", "Chunk"]:
        """Two parts, cut at the best pause near the middle of the speech."""
        spans = self.speech()
        first, last = spans[0][0], spans[-1][1]
        cut = self.best_cut(first + (last - first) / 4, last - (last - first) / 4)
        return self.between(0, cut), self.between(cut)

    def best_cut(self, earliest: float, latest: float) -> float:
        """The best pause between two times, or else the quietest point."""
        frames = round(earliest / FRAME_SECONDS), round(latest / FRAME_SECONDS)
        return cuts.best_cut(self.voice, loudness(self.samples), *frames) * FRAME_SECONDS

    def between(self, start: float, end: float = CHUNK_SECONDS + 1) -> "Chunk":
        """The part from one time to another, counted from the chunk's start."""
        return self._frames(round(start / FRAME_SECONDS), round(end / FRAME_SECONDS))

    def around(self, span: tuple[float, float], speech: list[tuple[float, float]]) -> "Chunk":
        """A span with a margin, which reaches at most halfway to the rest of the speech."""
        (start, end), margin = span, cuts.MARGIN * FRAME_SECONDS
        before = [(start + b) / 2 for _, b in speech if b <= start]
        after = [(end + a) / 2 for a, _ in speech if a >= end]
        return self.between(max(0, start - margin, *before), min([end + margin, *after]))

    def _frames(self, start: int, end: int) -> "Chunk":
        samples = leveled(self.samples[start * FRAME : end * FRAME])
        return Chunk(self.start + start * FRAME, samples, self.voice[start:end])


class Chunker:
    def __init__(self) -> None:
        self.detector = load_model()

    def chunks(
        self, recording: Recording, cutting: Cutting | None = None
    ) -> Generator[Chunk, None, None]:
        """By default a recording that fits stays whole, as a reference implementation takes it.

        Long silences are still left out, since Whisper loses its place in them.
        """
        listener = Listener(self.detector)
        blocks = (held[own] for held, own in with_context(recording.blocks(), _LISTENING_BLOCK, 0))
        rules = cutting or DEFAULT_CUTTING

        def listen(block: Samples) -> tuple[Samples, Samples]:
            return block, rules.rescaled(listener.listen(evened(block)))

        if recording.seconds > CHUNK_SECONDS:
            with contextlib.closing(prefetched(blocks, _BLOCKS_AHEAD)) as decoded:
                yield from cut_stream(map(listen, decoded), rules)
        elif parts := list(map(listen, blocks)):
            samples, voice = map(np.concatenate, zip(*parts, strict=True))
            if cutting or cuts.has_long_silence(voice):
                yield from cut_stream(iter(parts), rules)
            elif cuts.speech_spans(voice):
                yield Chunk(0, evened(samples[:_CHUNK_SAMPLES], voice), voice)


def cut_stream(
    heard: Iterator[tuple[Samples, Samples]], cutting: Cutting = DEFAULT_CUTTING
) -> Iterator[Chunk]:
    """Cut blocks of samples, each with its probabilities of speech, holding little at a time."""
    longest = _CHUNK_SAMPLES // FRAME
    start, samples, voice = 0, _nothing(), _nothing()
    while True:
        while len(voice) < cuts.lookahead(longest) and (block := next(heard, None)):
            samples, voice = np.concatenate([samples, block[0]]), np.concatenate([voice, block[1]])
        if not len(voice):
            return
        frames, is_speech = cuts.next_chunk(voice, loudness(samples), longest, cutting)
        if is_speech:
            yield Chunk(start, evened(samples[: frames * FRAME], voice[:frames]), voice[:frames])
        start += frames * FRAME
        samples, voice = samples[frames * FRAME :], voice[frames:]
