"""Recordings in, finished segments out in order, with a few chunks in flight."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shared import values
from shared.audio.chunks import CHUNK_SECONDS, Chunk, Chunker
from shared.audio.inputs import AudioLimits, read_audio
from shared.audio.prefetch import prefetched
from shared.audio.recordings import Recording
from shared.errors import RequestError
from shared.runtime.feed import Feed, WaveFeed
from shared.speech.engine import Abilities, Decoding, SpeechEngine, SpeechOptions, Task
from shared.speech.recovery import Outcome, Recovery, Steps
from shared.speech.segments import Segment

# Finished chunks wait for a slow one before them. This bounds how many, as a multiple of those in
# flight.
_MOST_AHEAD = 4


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
    outcome: Outcome | None = None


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

    What is handed to the engine follows from its results alone, and never from timing.
    """

    def __init__(
        self,
        engine: SpeechEngine,
        chunker: Chunker,
        recordings: Sequence[Recording],
        options: SpeechOptions,
        on_finish: Callable[[float], None] | None = None,
    ) -> None:
        self._on_finish = on_finish  # is told the seconds of audio
        self.transcripts = [Transcript(one.seconds, options.language) for one in recordings]
        self._engine, self._chunker = engine, chunker
        self._recordings, self._options = recordings, options
        self._recovery = Recovery(engine.abilities)

    def result(self) -> list[Transcript]:
        for _ in self:
            pass
        return self.transcripts

    def _chunks(self) -> Generator[tuple[Transcript, Chunk], None, None]:
        for transcript, recording in zip(self.transcripts, self._recordings, strict=True):
            for chunk in self._chunker.chunks(recording):
                yield transcript, chunk
            transcript.seconds = recording.seconds  # exact, now that all of it has been decoded

    def __iter__(self) -> Iterator[Segment]:
        abilities = self._engine.abilities
        size = abilities.chunks_in_flight
        feed: Feed[Task] = (Feed if abilities.continuous else WaveFeed)(self._engine.submit)
        chunks = self._chunks()
        if sum(transcript.seconds for transcript in self.transcripts) > CHUNK_SECONDS:
            chunks = prefetched(chunks, size)
        ready: deque[tuple[Transcript, Chunk]] = deque()
        begun: deque[_Work] = deque()
        in_flight: dict[int, _Work] = {}  # by the id of its task
        tasks: list[Task] = []

        def has_chunk() -> bool:
            ready.extend(itertools.islice(chunks, 1 - len(ready)))
            return bool(ready)

        try:
            while True:
                finished = list(_take_finished(begun))
                while len(in_flight) < size and len(begun) < size * _MOST_AHEAD and has_chunk():
                    if self._awaits_language(ready[0][0], begun):
                        break
                    begun.append(self._begin(*ready.popleft()))
                    tasks.append(next(begun[-1].steps))
                    in_flight[id(tasks[-1])] = begun[-1]
                    # While the batch fills, the engine starts on 1 chunk, then on 2, 4 and so on.
                    if len(in_flight) < size and len(in_flight).bit_count() == 1:
                        feed.put(tasks, more=True)
                        tasks = []
                feed.put(tasks)
                for transcript, segment in finished:
                    transcript.segments.append(segment)
                    yield segment
                if not in_flight:
                    break
                task, result = feed.take()
                work, tasks = in_flight.pop(id(task)), []
                try:
                    tasks.append(work.steps.send(self._rewritten(result, task)))
                    in_flight[id(tasks[0])] = work
                except StopIteration as end:
                    work.outcome = end.value
        finally:
            feed.close()
            chunks.close()
        if self._on_finish:
            self._on_finish(sum(transcript.seconds for transcript in self.transcripts))

    def _rewritten(self, result: Any, task: Task) -> Any:
        """An engine's optional `rewrite_text` runs here, so that the model's thread is free."""
        rewrite = getattr(self._engine, "rewrite_text", None)
        if rewrite is None or not isinstance(result, Decoding):
            return result
        passages = (replace(one, text=rewrite(one.text, task.options)) for one in result.passages)
        return replace(result, passages=tuple(passages))

    def _awaits_language(self, transcript: Transcript, begun: deque[_Work]) -> bool:
        """A recording's first speech decides its language."""
        detects = transcript.language is None and len(self._engine.abilities.languages) > 1
        return detects and bool(begun) and begun[-1].transcript is transcript

    def _begin(self, transcript: Transcript, chunk: Chunk) -> _Work:
        options = replace(self._options, language=transcript.language)
        return _Work(transcript, self._recovery.decode_with_fallback(chunk, options))


def _take_finished(begun: deque[_Work]) -> Iterator[tuple[Transcript, Segment]]:
    while begun and (outcome := begun[0].outcome):
        transcript = begun.popleft().transcript
        transcript.truncated |= outcome.truncated
        transcript.language = transcript.language or outcome.language
        for segment in outcome.segments:
            yield transcript, segment


class SpeechPipeline:
    def __init__(self, engine: SpeechEngine, limits: AudioLimits) -> None:
        self.engine = engine
        self.limits = limits
        self.audio_seconds = 0.0  # of all the requests that have finished
        self._chunker = Chunker()

    def start(self, inputs: Any, options: SpeechOptions) -> Transcription:
        """Refuses at once bad audio and what the engine cannot do. The work begins on iterating."""
        check_abilities(options, self.engine.abilities)
        recordings = read_audio(inputs, self.limits)
        return Transcription(self.engine, self._chunker, recordings, options, self._count)

    def _count(self, seconds: float) -> None:
        self.audio_seconds += seconds
