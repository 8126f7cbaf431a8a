"""Recordings in, finished segments out in order, with a few chunks in flight."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shared import values
from shared.audio.chunks import Chunk, Chunker
from shared.audio.inputs import AudioLimits, read_audio
from shared.audio.prefetch import prefetched
from shared.audio.recordings import Recording
from shared.errors import RequestError
from shared.speakers.diarizer import Diarization, Diarizer
from shared.speech.assembly import Assembly
from shared.speech.channels import Channel
from shared.speech.driver import ChunkJob, drive
from shared.speech.engine import Abilities, ChecksOptions, SpeechEngine, SpeechOptions
from shared.speech.family import Family, Outcome
from shared.speech.segments import Segment, Transcript
from shared.speech.whisper.family import WHISPER


def check_abilities(options: SpeechOptions, abilities: Abilities) -> None:
    if options.beams > 1 and not abilities.beams:
        raise values.refusal("num_beams", "1 on this engine", options.beams)
    if options.word_times and not abilities.word_times:
        raise RequestError("This model cannot time words", parameter="timestamp_granularities")
    if options.translate and not abilities.translation:
        raise RequestError("This model cannot translate")
    for name, codes in (("languages", options.languages), ("language", [options.assumed_language])):
        for code in codes:
            if not (code is None or code in abilities.languages or abilities.any_language):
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


class Transcription:
    """One request. Iterate once for its segments as they finish; `transcripts` fills as you do."""

    def __init__(
        self,
        pipeline: "SpeechPipeline",
        recordings: Sequence[Recording],
        options: SpeechOptions,
        start_diarization: Callable[[], Diarization] | None,
    ) -> None:
        self.transcripts = [Transcript(one.seconds, options.assumed_language) for one in recordings]
        abilities, chunker = pipeline.engine.abilities, pipeline.chunker
        if options.names_speakers and abilities.word_times:
            options = replace(options, word_times=True)
        self._pipeline, self._options = pipeline, options
        self._assemblies = [
            Assembly(transcript, recording, options, abilities, chunker, start_diarization)
            for transcript, recording in zip(self.transcripts, recordings, strict=True)
        ]

    @property
    def _seconds(self) -> float:
        return sum(transcript.seconds for transcript in self.transcripts)

    def result(self) -> list[Transcript]:
        for _ in self:
            pass
        return self.transcripts

    def __iter__(self) -> Iterator[Segment]:
        with contextlib.closing(self.with_progress()) as items:
            yield from (item for item in items if isinstance(item, Segment))

    def with_progress(self) -> Generator[Segment | float, None, None]:
        """The segments, and after each chunk the share of its recording that is done."""
        engine, family = self._pipeline.engine, self._pipeline.family
        jobs = (job for assembly in self._assemblies for job in assembly.jobs())
        if self._seconds > family.chunk_seconds:
            jobs = prefetched(jobs, engine.abilities.chunks_in_flight)
        chunks = sum(assembly.expected_chunks for assembly in self._assemblies)
        finished = drive(engine, family, jobs, self._options, chunks)
        try:
            for assembly, pairs in itertools.groupby(finished, lambda pair: pair[0].tag):
                for job, outcome in pairs:
                    yield from _appended(assembly.transcript, assembly.add(job, outcome))
                    yield assembly.progress
                yield from _appended(assembly.transcript, assembly.finish())
        finally:
            for assembly in self._assemblies:
                assembly.close()
            finished.close()
            jobs.close()
        self._pipeline.audio_seconds += self._seconds


def _appended(transcript: Transcript, segments: Iterable[Segment]) -> Iterator[Segment]:
    for segment in segments:
        transcript.segments.append(segment)
        yield segment


class SpeechPipeline:
    def __init__(self, engine: SpeechEngine, limits: AudioLimits, family: Family = WHISPER) -> None:
        self.engine, self.limits, self.family = engine, limits, family
        self.audio_seconds = 0.0  # of all the requests that have finished
        self.chunker, self._diarizer = Chunker(family.chunk_seconds, family.cutting), Diarizer()

    def check(self, options: SpeechOptions) -> None:
        """Refuse what the engine cannot do."""
        check_abilities(options, self.engine.abilities)
        if isinstance(self.engine, ChecksOptions):
            self.engine.check_options(options)

    def start(self, inputs: Any, options: SpeechOptions) -> Transcription:
        """Refuses at once bad audio and what the engine cannot do. The work begins on iterating."""
        self.check(options)
        recordings = read_audio(inputs, self.limits, options.audio_track)
        if options.separate_channels:
            for recording in recordings:
                recording.check_separable()
        speakers = options.speakers
        diarize = self._diarizer.prepare(speakers, self.limits) if speakers else None
        return Transcription(self, recordings, options, diarize)

    def transcribe_chunk(self, chunk: Chunk, options: SpeechOptions) -> Outcome:
        """One chunk that the caller has cut, such as a live turn."""
        job = ChunkJob(Channel(options.assumed_language), chunk, None)
        ((_, outcome),) = drive(self.engine, self.family, iter([job]), options)
        return outcome
