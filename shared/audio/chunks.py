"""Walk a recording and give its speech as chunks that a model can take whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shared.audio import SAMPLE_RATE, cuts
from shared.audio.decode import Recording, Samples
from shared.audio.voice import FRAME, FRAME_SECONDS, VoiceDetector, any_speech, leveled, loudness

CHUNK_SECONDS = 30
_CHUNK_SAMPLES = CHUNK_SECONDS * SAMPLE_RATE
_LISTENING_BLOCK = 128 * FRAME  # each gets a gain of its own, so a quiet speaker is heard too


@dataclass(eq=False)
class Chunk:
    start: int  # the sample of the recording at which it begins
    samples: Samples
    voice: Samples | None = None  # each frame's probability of speech, once something needs it
    encoded: Any = field(default=None, repr=False)  # an engine's, so that a retry need not encode

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def offset(self) -> float:
        return self.start / SAMPLE_RATE


def _regroup(blocks: Iterable[Samples], size: int) -> Iterator[Samples]:
    held = np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) >= size:
            yield held[:size]
            held = held[size:]
    if len(held):
        yield held


class Chunker:
    def __init__(self) -> None:
        self._detector = VoiceDetector()

    def chunks(self, recording: Recording) -> Iterator[Chunk]:
        """A recording that fits stays whole, as a reference implementation would take it."""
        with self._detector.listener() as listener:
            if recording.seconds <= CHUNK_SECONDS:
                samples = recording.samples()[:_CHUNK_SAMPLES]
                blocks = _regroup([samples], _LISTENING_BLOCK)
                if any_speech(p for block in blocks for p in listener.probabilities(block)):
                    yield Chunk(0, leveled(samples))
            else:
                blocks = _regroup(recording.blocks(), _LISTENING_BLOCK)
                yield from cut_stream((block, listener.listen(block)) for block in blocks)

    def voice(self, chunk: Chunk) -> Samples:
        if chunk.voice is None:
            with self._detector.listener() as listener:
                blocks = _regroup([chunk.samples], _LISTENING_BLOCK)
                chunk.voice = np.concatenate([listener.listen(block) for block in blocks])
        return chunk.voice

    def speech(self, chunk: Chunk) -> list[tuple[float, float]]:
        """When there is speech, in seconds from the chunk's start."""
        spans = cuts.speech_spans(self.voice(chunk))
        return [(a * FRAME_SECONDS, min(b * FRAME_SECONDS, chunk.seconds)) for a, b in spans]

    def halves(self, chunk: Chunk) -> list[Chunk]:
        """Two parts, cut at the best pause near the middle of the speech."""
        voice = self.voice(chunk)
        spans = cuts.speech_spans(voice) or [(0, len(voice))]
        first, last = spans[0][0], spans[-1][1]
        quarter = (last - first) // 4
        cut = cuts.best_cut(voice, loudness(chunk.samples), first + quarter + 1, last - quarter)
        return [self._part(chunk, 0, cut), self._part(chunk, cut, len(voice))]

    def between(self, chunk: Chunk, start: float, end: float = CHUNK_SECONDS + 1) -> Chunk:
        """The part from one time to another, counted from the chunk's start."""
        return self._part(chunk, round(start / FRAME_SECONDS), round(end / FRAME_SECONDS))

    def _part(self, chunk: Chunk, start: int, end: int) -> Chunk:
        samples = leveled(chunk.samples[start * FRAME : end * FRAME])
        return Chunk(chunk.start + start * FRAME, samples, self.voice(chunk)[start:end])


def cut_stream(heard: Iterator[tuple[Samples, Samples]]) -> Iterator[Chunk]:
    """Cut blocks of samples, each with its probabilities of speech, holding little at a time."""
    longest = _CHUNK_SAMPLES // FRAME
    start = 0
    samples: Samples = np.zeros(0, np.float32)
    voice: Samples = np.zeros(0, np.float32)
    while True:
        while len(voice) < cuts.lookahead(longest) and (block := next(heard, None)):
            samples, voice = np.concatenate([samples, block[0]]), np.concatenate([voice, block[1]])
        if not len(voice):
            return
        frames, is_speech = cuts.next_chunk(voice, loudness(samples), longest)
        if is_speech:
            yield Chunk(start, leveled(samples[: frames * FRAME]), voice[:frames])
        start += frames * FRAME
        samples, voice = samples[frames * FRAME :], voice[frames:]
