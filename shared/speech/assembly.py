"""How one recording is taken apart into chunks, and how its segments are put together."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace

from shared.audio import SAMPLE_RATE
from shared.audio.chunks import Chunk, Chunker
from shared.audio.cuts import FRAME_SECONDS, Cutting
from shared.audio.decode import Block
from shared.audio.recordings import Recording
from shared.speakers.diarizer import Diarization
from shared.speakers.turns import Turn, letters
from shared.speech.channels import Channel, with_samples
from shared.speech.driver import ChunkJob
from shared.speech.engine import Abilities, SpeechOptions
from shared.speech.family import Outcome
from shared.speech.segments import Segment, Transcript, split_at_pauses
from shared.speech.speakers import cut_at_changes, label_segments, reletter

_USUAL_FILL = 0.8  # of a chunk, since it ends at a pause
_TURN_PAUSE_SECONDS = 0.8  # on one channel, in which the other side may have spoken


@dataclass(eq=False)
class Assembly:
    """With speakers, segments are held to the recording's end, when their labels are known."""

    transcript: Transcript
    recording: Recording
    options: SpeechOptions
    abilities: Abilities
    chunker: Chunker
    start_diarization: Callable[[], Diarization] | None
    _heard_until: dict[Channel, float] = field(default_factory=dict)
    _diarization: Diarization | None = None
    _turns: list[Turn] = field(default_factory=list)
    _speakers: dict[int, str] = field(
        default_factory=dict
    )  # of chunks cut at turns, by their start
    _held: list[Segment] = field(default_factory=list)

    @property
    def _channels(self) -> int:
        return self.recording.channels if self.options.separate_channels else 1

    @property
    def expected_chunks(self) -> int:
        usual_seconds = _USUAL_FILL * self.chunker.chunk_seconds
        return self._channels * math.ceil(self.transcript.seconds / usual_seconds)

    @property
    def progress(self) -> float:
        """The share of the recording that is done."""
        return min(1.0, sum(self._heard_until.values()) / self._channels / self.transcript.seconds)

    def jobs(self) -> Generator[ChunkJob["Assembly"], None, None]:
        """Those of the first track that has speech."""
        for number, track in enumerate(self.recording.tracks()):
            spoken, chunks = False, self._chunks(track)
            if self.abilities.detection and not (
                self.options.assumed_language or self.options.multilingual
            ):
                seconds = self.chunker.chunk_seconds
                chunks = with_samples(chunks, seconds, is_long=track.seconds > seconds)
            for channel, chunk in chunks:
                spoken = True
                yield ChunkJob(channel, chunk, self)
            if spoken or not number:
                self.transcript.seconds = track.seconds  # exact, now that all has been decoded
            if spoken:
                return

    def add(self, job: ChunkJob["Assembly"], outcome: Outcome) -> list[Segment]:
        """Take a chunk's outcome, and give the segments that are now final."""
        self._heard_until[job.channel] = job.chunk.offset + job.chunk.seconds
        self.transcript.truncated |= outcome.truncated
        if not (self.transcript.segments or self._held):
            self.transcript.language = outcome.language or self.transcript.language
        if not self.options.names_speakers:
            return outcome.segments
        speaker = job.channel.speaker or self._speakers.get(job.chunk.start)
        self._held += [replace(segment, speaker=speaker) for segment in outcome.segments]
        return []

    def finish(self) -> list[Segment]:
        """The segments that were held."""
        if self.options.separate_channels:
            self._held.sort(key=lambda segment: str(segment.speaker))
            if self._held:
                self.transcript.language = self._held[0].language or self.transcript.language
            parts = (split_at_pauses(segment, _TURN_PAUSE_SECONDS) for segment in self._held)
            return sorted(itertools.chain(*parts), key=lambda segment: segment.start)
        if self._diarization and self.abilities.word_times:
            return label_segments(self._held, self._diarization.turns())
        return reletter(self._held, self._turns)

    def close(self) -> None:
        if self._diarization:
            self._diarization.close()

    def _chunks(self, track: Recording) -> Iterator[tuple[Channel, Chunk]]:
        cutting, timed = self.options.cutting, self.abilities.word_times
        language = self.options.assumed_language
        if self.options.separate_channels:
            if not timed:  # then only a chunk's edges can show where a turn ends
                cutting = cutting or Cutting(silence=round(_TURN_PAUSE_SECONDS / FRAME_SECONDS))
            channels = [
                Channel(language, one) for one in itertools.islice(letters(), track.channels)
            ]
            for number, chunk in self.chunker.channel_chunks(track, cutting):
                yield channels[number], chunk
            return
        channel = Channel(language)
        if self.start_diarization:
            diarization = self._diarization = self.start_diarization()
            if timed:
                track = Recording(track.seconds, functools.partial(_overheard, track, diarization))
            else:  # with no word times, the turns must be known before the chunks are cut
                for block in track.blocks():
                    diarization.hear(block)
                self._turns = diarization.turns()
        for chunk in self.chunker.chunks(track, cutting):
            if self._diarization and not timed:
                for part, speaker in cut_at_changes(chunk, self._turns):
                    self._speakers[part.start] = speaker
                    yield channel, part
            else:
                yield channel, chunk


def _overheard(recording: Recording, diarization: Diarization) -> Iterator[Block]:
    """The recording's samples, which the diarization hears on their way."""
    for samples in recording.blocks():
        diarization.hear(samples)
        yield Block(samples[:, None], SAMPLE_RATE)
