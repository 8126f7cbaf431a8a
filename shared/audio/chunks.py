"""Walk a recording and give its speech as chunks that a model can take whole."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from shared.audio import SAMPLE_RATE, cuts
from shared.audio.cuts import DEFAULT_CUTTING, FRAME_SECONDS, Cutting
from shared.audio.decode import Samples
from shared.audio.levels import evened, leveled, loudness
from shared.audio.prefetch import prefetched, side_by_side
from shared.audio.recordings import Recording
from shared.audio.silero import FRAME, Listener, load_model
from shared.audio.windows import with_context

_LISTENING_BLOCK = 128 * FRAME  # each gets a gain of its own, so a quiet speaker is heard too
# Ranges are searched for speech side by side. The detector first hears the block before each.
_LISTENING_RANGE = 10 * _LISTENING_BLOCK


def _nothing() -> Samples:
    return np.zeros(0, np.float32)


@dataclass(eq=False)
class Chunk:
    start: int  # the sample of the recording at which it begins
    samples: Samples
    voice: Samples = field(default_factory=_nothing)  # each frame's probability of speech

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

    def between(self, start: float, end: float | None = None) -> "Chunk":
        """The part from one time to another, counted from the chunk's start."""
        first, last = (
            round(start / FRAME_SECONDS),
            None if end is None else round(end / FRAME_SECONDS),
        )
        samples = leveled(self.samples[first * FRAME : last and last * FRAME])
        return Chunk(self.start + first * FRAME, samples, self.voice[first:last])

    def around(self, span: tuple[float, float], speech: list[tuple[float, float]]) -> "Chunk":
        """A span with a margin, which reaches at most halfway to the rest of the speech."""
        (start, end), margin = span, cuts.MARGIN * FRAME_SECONDS
        before = [(start + b) / 2 for _, b in speech if b <= start]
        after = [(end + a) / 2 for a, _ in speech if a >= end]
        return self.between(max(0, start - margin, *before), min([end + margin, *after]))


class Cutter:
    """Cuts one channel's blocks into chunks as they come, holding little at a time."""

    def __init__(self, chunk_seconds: int, cutting: Cutting = DEFAULT_CUTTING) -> None:
        self._most_samples, self._cutting = chunk_seconds * SAMPLE_RATE, cutting
        self._longest = self._most_samples // FRAME
        self._start, self._samples, self._voice = 0, _nothing(), _nothing()

    def push(self, samples: Samples, voice: Samples) -> Iterator[Chunk]:
        """`voice` is each frame's probability of speech."""
        self._samples = np.concatenate([self._samples, samples])
        self._voice = np.concatenate([self._voice, voice])
        return self._cut(while_over=cuts.lookahead(self._longest) - 1)

    def finish(self, *, whole: bool = False) -> Iterator[Chunk]:
        """With `whole`, only long silences are left out, in which a model loses its place."""
        if not whole or self._start or cuts.has_long_silence(self._voice):
            yield from self._cut(while_over=0)
        elif cuts.speech_spans(self._voice):
            yield Chunk(0, evened(self._samples[: self._most_samples], self._voice), self._voice)

    def _cut(self, while_over: int) -> Iterator[Chunk]:
        while len(voice := self._voice) > while_over:
            # Each cut sees as much, however large the blocks that were pushed.
            samples, start, seen = self._samples, self._start, cuts.lookahead(self._longest)
            frames, is_speech = cuts.next_chunk(
                voice[:seen], loudness(samples[: seen * FRAME]), self._longest, self._cutting
            )
            self._start += frames * FRAME
            self._samples, self._voice = samples[frames * FRAME :], voice[frames:]
            if is_speech:
                yield Chunk(
                    start, evened(samples[: frames * FRAME], voice[:frames]), voice[:frames]
                )


class Chunker:
    """By default a recording that fits stays whole, as a reference implementation takes it."""

    def __init__(self, chunk_seconds: int = 30, cutting: Cutting = DEFAULT_CUTTING) -> None:
        self.chunk_seconds, self._cutting, self.detector = chunk_seconds, cutting, load_model()

    def chunks(self, recording: Recording, cutting: Cutting | None = None) -> Iterator[Chunk]:
        """Of the mix of its channels."""
        blocks = (samples[:, None] for samples in recording.blocks())
        return (chunk for _, chunk in self._cut(blocks, 1, recording.seconds, cutting))

    def channel_chunks(
        self, recording: Recording, cutting: Cutting | None = None
    ) -> Iterator[tuple[int, Chunk]]:
        """Of each channel apart, with its number, from one pass over the recording."""
        return self._cut(recording.channel_blocks(), recording.channels, recording.seconds, cutting)

    def _cut(
        self, decoded: Iterable[Samples], channels: int, seconds: float, cutting: Cutting | None
    ) -> Iterator[tuple[int, Chunk]]:
        rules, fits = cutting or self._cutting, seconds <= self.chunk_seconds
        cutters = [Cutter(self.chunk_seconds, rules) for _ in range(channels)]
        ranges = with_context(decoded, _LISTENING_RANGE, _LISTENING_BLOCK)
        heard = (self._listen(one) for one in ranges)
        if not fits:
            heard = side_by_side(self._listen, prefetched(ranges, 1))
        with contextlib.closing(heard):
            for tracks in heard:
                for number, (samples, voice) in enumerate(tracks):
                    found = cutters[number].push(samples, rules.rescaled(voice))
                    yield from ((number, chunk) for chunk in found)
        for number, cutter in enumerate(cutters):
            yield from ((number, chunk) for chunk in cutter.finish(whole=fits and not cutting))

    def _listen(self, held: tuple[Samples, slice]) -> list[tuple[Samples, Samples]]:
        """For each channel of a range, its samples and each frame's probability of speech."""
        (frames, own), heard = held, []
        for samples in frames[: own.stop].T:
            listener = Listener(self.detector)
            blocks = np.split(samples, range(_LISTENING_BLOCK, len(samples), _LISTENING_BLOCK))
            voice = np.concatenate([listener.listen(evened(block)) for block in blocks])
            heard.append((samples[own], voice[own.start // FRAME :]))
        return heard
