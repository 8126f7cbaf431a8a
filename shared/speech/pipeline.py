"""Recordings in, finished segments out in order, with a few chunks in flight."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from shared import values
from shared.audio.chunks import Chunk, Chunker
from shared.audio.decode import Recording
from shared.audio.inputs import AudioLimits, read_audio
from shared.errors import RequestError
from shared.speech.engine import Abilities, SpeechEngine, SpeechOptions, Task
from shared.speech.recovery import Outcome, Recovery, Steps
from shared.speech.segments import Segment

# Finished chunks wait for a slow one before them. This bounds how many, in waves.
_MOST_WAVES_AHEAD = 4


@dataclass
class Transcript:
    seconds: float
    language: str | None
    segments: list[Segment] = field(default_factory=list)
    truncated: bool = False

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


@dataclass(eq=False)
class _Work:
    transcript: Transcript
    steps: Steps
    state: Task | Outcome


def check_abilities(options: SpeechOptions, abilities: Abilities) -> None:
    if options.beams > 1 and not abilities.beams:
        raise values.refusal("num_beams", "1 on this engine", options.beams)
    if options.word_times and not abilities.word_times:
        raise RequestError("This model cannot time words", parameter="timestamp_granularities")
    if options.translate and not abilities.translation:
        raise RequestError("This model cannot translate")
    if options.language is not None and options.language not in abilities.languages:
        known = ", ".join(sorted(abilities.languages))
        allowed = f"one of {known}" if known else "left out with this model"
        raise values.refusal("language", allowed, options.language)


class Transcription:
    """One request. Iterate once for its segments as they finish; `transcripts` fills as you do.

    Tasks go to the engine in waves. The batches of a lone request then never depend on timing,
    and neither does its rounding.
    """

    def __init__(
        self,
        engine: SpeechEngine,
        chunker: Chunker,
        recordings: Sequence[Recording],
        options: SpeechOptions,
    ) -> None:
        self.transcripts = [Transcript(one.seconds, options.language) for one in recordings]
        self._engine, self._chunker = engine, chunker
        self._recordings, self._options = recordings, options
        self._recovery = Recovery(engine.abilities)
        self._futures: list[Future[Any]] = []

    def result(self) -> list[Transcript]:
        for _ in self:
            pass
        return self.transcripts

    def _chunks(self) -> Generator[tuple[Transcript, Chunk], None, None]:
        for transcript, recording in zip(self.transcripts, self._recordings, strict=True):
            for chunk in self._chunker.chunks(recording):
                yield transcript, chunk

    def __iter__(self) -> Iterator[Segment]:
        size = self._engine.abilities.chunks_in_flight
        chunks = self._chunks()
        ready: deque[tuple[Transcript, Chunk]] = deque()
        begun: deque[_Work] = deque()
        wave: list[_Work] = []

        def cut_ahead() -> None:
            while len(ready) < size and (pair := next(chunks, None)):
                ready.append(pair)

        try:
            cut_ahead()
            while ready or begun:
                while ready and len(wave) < size and len(begun) < size * _MOST_WAVES_AHEAD:
                    if self._awaits_language(ready[0][0], begun):
                        break
                    wave.append(self._begin(*ready.popleft()))
                    begun.append(wave[-1])
                self._submit(wave)
                cut_ahead()
                for work, future in zip(wave, self._futures, strict=True):
                    try:
                        work.state = work.steps.send(future.result())
                    except StopIteration as end:
                        work.state = end.value
                    yield from _collect(begun)
                wave = [work for work in wave if not isinstance(work.state, Outcome)]
        finally:
            for future in self._futures:
                future.cancel()
            chunks.close()

    def _awaits_language(self, transcript: Transcript, begun: deque[_Work]) -> bool:
        """A recording's first speech decides its language."""
        detects = transcript.language is None and len(self._engine.abilities.languages) > 1
        return detects and bool(begun) and begun[-1].transcript is transcript

    def _begin(self, transcript: Transcript, chunk: Chunk) -> _Work:
        steps = self._recovery.settle(chunk, replace(self._options, language=transcript.language))
        return _Work(transcript, steps, next(steps))

    def _submit(self, wave: list[_Work]) -> None:
        tasks = [work.state for work in wave if not isinstance(work.state, Outcome)]
        self._futures = self._engine.submit(tasks, id(self))


def _collect(begun: deque[_Work]) -> Iterator[Segment]:
    while begun and isinstance(outcome := begun[0].state, Outcome):
        transcript = begun.popleft().transcript
        transcript.truncated |= outcome.truncated
        transcript.language = transcript.language or outcome.language
        for segment in outcome.segments:
            transcript.segments.append(segment)
            yield segment


class SpeechPipeline:
    def __init__(self, engine: SpeechEngine, limits: AudioLimits) -> None:
        self.engine = engine
        self.limits = limits
        self._chunker = Chunker()

    def start(self, inputs: Any, options: SpeechOptions) -> Transcription:
        """Refuses at once bad audio and what the engine cannot do. The work begins on iterating."""
        check_abilities(options, self.engine.abilities)
        return Transcription(self.engine, self._chunker, read_audio(inputs, self.limits), options)
