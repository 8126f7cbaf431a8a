"""Recordings in, finished segments out in order, with a few chunks in flight."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shared import values
from shared.audio.chunks import CHUNK_SECONDS, Chunk, Chunker
from shared.audio.inputs import AudioLimits, read_audio
from shared.audio.prefetch import prefetched
from shared.audio.recordings import Recording
from shared.errors import RequestError
from shared.runtime.feed import Feed, WaveFeed
from shared.speakers.diarizer import Diarization, Diarizer
from shared.speech.assembly import Assembly, Piece
from shared.speech.engine import Abilities, Align, Decoding, SpeechEngine, SpeechOptions, Task
from shared.speech.segments import Segment, Transcript
from shared.speech.steps import Runner, Steps
from shared.speech.whisper.languages import (
    Channel,
    detect,
    likeliest,
    may_hide_a_language,
    split_at_changes,
    split_by_language,
)
from shared.speech.whisper.recovery import Outcome, Recovery

# Finished chunks wait for a slow one before them. This bounds how many, as a multiple of those in
# flight.
_MOST_AHEAD = 4


@dataclass(eq=False)
class _Work:
    piece: Piece
    runner: Runner


def check_abilities(options: SpeechOptions, abilities: Abilities) -> None:
    if options.beams > 1 and not abilities.beams:
        raise values.refusal("num_beams", "1 on this engine", options.beams)
    if options.word_times and not abilities.word_times:
        raise RequestError("This model cannot time words", parameter="timestamp_granularities")
    if options.translate and not abilities.translation:
        raise RequestError("This model cannot translate")
    for name, codes in (("languages", options.languages), ("language", [options.assumed_language])):
        for code in codes:
            if code is not None and code not in abilities.languages:
                known = ", ".join(sorted(abilities.languages))
                allowed = f"one of {known}" if known else "left out with this model"
                raise values.refusal(name, allowed, code)
    for name, asked, able in (
        ("multilingual", options.multilingual, abilities.detection),
        ("languages", len(options.languages) > 1, abilities.detection),
        ("keywords", options.keywords, abilities.keywords),
        ("include", options.logprobs, abilities.token_scores),
    ):
        if asked and not able:
            raise RequestError(f"{name} must be left out with this model", parameter=name)


def _feed(engine: SpeechEngine) -> Feed[Task]:
    return (Feed if engine.abilities.continuous else WaveFeed)(engine.submit)


def _steps(
    chunk: Chunk, channel: Channel, options: SpeechOptions, abilities: Abilities
) -> Steps[Outcome]:
    """A chunk's tasks. The first chunk that shows a language sets its channel's."""
    recovery, first, parts = Recovery(abilities), None, []
    if options.multilingual and options.language is None:
        parts = yield from split_by_language(chunk, options)
    elif channel.language is None and channel.sample:
        channel.language = likeliest((yield from detect(channel.sample, options)))
    assumed = replace(options, language=channel.language)
    if options.multilingual is None and options.language is None and abilities.span_detection:
        if not abilities.keeps_encoding:
            # The check would encode the chunk again, so it waits for a sign that it is needed.
            first = yield recovery.first_task(chunk, assumed)
        if first is None or may_hide_a_language(first, chunk):
            parts = yield from split_at_changes(chunk, channel, options)
    if parts:
        steps = [
            recovery.decode_with_fallback(one, replace(options, language=code))
            for one, code in parts
        ]
        return sum((yield steps), Outcome())
    if first is None:
        assumed = replace(options, language=channel.language)  # another chunk may have changed it
    outcome = yield from recovery.decode_with_fallback(chunk, assumed, first)
    channel.language = channel.language or outcome.language
    return outcome


def _rewritten(engine: SpeechEngine, result: Any, task: Task) -> Any:
    """An engine's optional `rewrite_text` runs here, so that the model's thread is free."""
    rewrite = getattr(engine, "rewrite_text", None)
    if rewrite is None or not isinstance(result, Decoding):
        return result
    passages = (replace(one, text=rewrite(one.text, task.options)) for one in result.passages)
    return replace(result, passages=tuple(passages))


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
        start_diarization: Callable[[], Diarization] | None = None,
    ) -> None:
        self._on_finish = on_finish  # is told the seconds of audio
        self.transcripts = [Transcript(one.seconds, options.assumed_language) for one in recordings]
        abilities = engine.abilities
        if options.names_speakers and abilities.word_times:
            options = replace(options, word_times=True)
        self._engine, self._options = engine, options
        self._assemblies = [
            Assembly(transcript, recording, options, abilities, chunker, start_diarization)
            for transcript, recording in zip(self.transcripts, recordings, strict=True)
        ]

    def result(self) -> list[Transcript]:
        for _ in self:
            pass
        return self.transcripts

    def __iter__(self) -> Iterator[Segment]:
        with contextlib.closing(self.with_progress()) as items:
            yield from (item for item in items if isinstance(item, Segment))

    def with_progress(self) -> Generator[Segment | float, None, None]:
        """The segments, and after each chunk the share of its recording that is done."""
        finished = self._finished()
        try:
            for assembly, works in itertools.groupby(finished, lambda work: work[0].assembly):
                for piece, outcome in works:
                    yield from _appended(assembly.transcript, assembly.add(piece, outcome))
                    yield piece.progress
                yield from _appended(assembly.transcript, assembly.finish())
        finally:
            for assembly in self._assemblies:
                assembly.close()
            finished.close()
        if self._on_finish:
            self._on_finish(sum(transcript.seconds for transcript in self.transcripts))

    def _pieces(self) -> Generator[Piece, None, None]:
        for assembly in self._assemblies:
            yield from assembly.pieces()

    def _finished(self) -> Generator[tuple[Piece, Outcome], None, None]:
        abilities = self._engine.abilities
        size, feed, pieces = abilities.chunks_in_flight, _feed(self._engine), self._pieces()
        if sum(transcript.seconds for transcript in self.transcripts) > CHUNK_SECONDS:
            pieces = prefetched(pieces, size)
        ready: deque[Piece] = deque()
        begun: deque[_Work] = deque()
        in_flight: dict[int, tuple[Task, Runner]] = {}  # by the id of the task
        tasks: list[Task] = []

        def has_chunk() -> bool:
            ready.extend(itertools.islice(pieces, 1 - len(ready)))
            return bool(ready)

        def busy() -> int:
            """An alignment takes no slot. Left out, it changes no batch, and so no word."""
            kinds = (type(task) for task, _ in in_flight.values())
            return sum(kind is not Align or not abilities.continuous for kind in kinds)

        try:
            while True:
                finished = list(_take_finished(begun))
                while busy() < size and len(begun) < size * _MOST_AHEAD and has_chunk():
                    if self._awaits_language(ready[0].channel, begun):
                        break
                    piece = ready.popleft()
                    steps = _steps(piece.chunk, piece.channel, self._options, abilities)
                    begun.append(_Work(piece, Runner(steps, parallel=abilities.continuous)))
                    started = begun[-1].runner.start()
                    in_flight |= {id(task): (task, begun[-1].runner) for task in started}
                    tasks += started
                    # While the batch fills, the engine starts on 1 chunk, then on 2, 4 and so on.
                    if busy() < size and busy().bit_count() == 1:
                        feed.put(tasks, more=True)
                        tasks = []
                feed.put(tasks)
                yield from finished
                if not in_flight:
                    break
                task, result = feed.take()
                _, runner = in_flight.pop(id(task))
                tasks = runner.resume(task, _rewritten(self._engine, result, task))
                in_flight |= {id(task): (task, runner) for task in tasks}
        finally:
            feed.close()
            pieces.close()

    def _awaits_language(self, channel: Channel, begun: deque[_Work]) -> bool:
        detects = len(self._engine.abilities.languages) > 1 and not self._options.multilingual
        unknown = detects and channel.language is None
        return unknown and bool(begun) and begun[-1].piece.channel is channel


def _take_finished(begun: deque[_Work]) -> Iterator[tuple[Piece, Outcome]]:
    while begun and begun[0].runner.done:
        work = begun.popleft()
        yield work.piece, work.runner.result


def _appended(transcript: Transcript, segments: Iterable[Segment]) -> Iterator[Segment]:
    for segment in segments:
        transcript.segments.append(segment)
        yield segment


class SpeechPipeline:
    def __init__(self, engine: SpeechEngine, limits: AudioLimits) -> None:
        self.engine = engine
        self.limits = limits
        self.audio_seconds = 0.0  # of all the requests that have finished
        self._chunker, self._diarizer = Chunker(), Diarizer()
        self.detector = self._chunker.detector

    def check(self, options: SpeechOptions) -> None:
        """Refuse what the engine cannot do."""
        check_abilities(options, self.engine.abilities)
        if check_options := getattr(self.engine, "check_options", None):
            check_options(options)

    def start(self, inputs: Any, options: SpeechOptions) -> Transcription:
        """Refuses at once bad audio and what the engine cannot do. The work begins on iterating."""
        self.check(options)
        recordings = read_audio(inputs, self.limits, options.audio_track)
        if options.separate_channels:
            for recording in recordings:
                recording.split_channels()  # which refuses too many
        speakers = options.speakers
        diarize = self._diarizer.prepare(speakers, self.limits) if speakers else None
        return Transcription(self.engine, self._chunker, recordings, options, self._count, diarize)

    def transcribe_chunk(self, chunk: Chunk, options: SpeechOptions) -> Outcome:
        """One chunk that the caller has cut, with the recovery that a recording's chunks get."""
        steps = _steps(chunk, Channel(options.assumed_language), options, self.engine.abilities)
        feed, runner = _feed(self.engine), Runner(steps, parallel=self.engine.abilities.continuous)
        try:
            tasks = runner.start()
            while not runner.done:
                feed.put(tasks)
                task, result = feed.take()
                tasks = runner.resume(task, _rewritten(self.engine, result, task))
            outcome: Outcome = runner.result
            return outcome
        finally:
            feed.close()

    def _count(self, seconds: float) -> None:
        self.audio_seconds += seconds
