"""How one recording is taken apart into chunks, and how its segments are put together."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace

from shared.audio import SAMPLE_RATE
from shared.audio.chunks import Chunk, Chunker
from shared.audio.cuts import FRAME_SECONDS, Cutting
from shared.audio.decode import Block
from shared.audio.recordings import Recording
from shared.speakers.diarizer import Diarization
from shared.speakers.turns import Turn, letters
from shared.speech.engine import Abilities, SpeechOptions
from shared.speech.segments import Segment, Transcript, split_at_pauses
from shared.speech.speakers import cut_at_changes, label_segments, reletter
from shared.speech.whisper.languages import Channel, look_ahead
from shared.speech.whisper.recovery import Outcome

_TURN_PAUSE_SECONDS = 0.8  # on one channel, in which the other side may have spoken


@dataclass(frozen=True)
class Piece:
    assembly: "Assembly"
    channel: Channel
    chunk: Chunk
    speaker: str | None
    progress: float  # the share of the recording that is done when this is


@dataclass(eq=False)
class Assembly:
    """With speakers, segments are held to the recording's end, when their labels are known."""

    transcript: Transcript
    recording: Recording
    options: SpeechOptions
    abilities: Abilities
    chunker: Chunker
    start_diarization: Callable[[], Diarization] | None
    _diarization: Diarization | None = None
    _turns: list[Turn] = field(default_factory=list)
    _held: list[Segment] = field(default_factory=list)

    def pieces(self) -> Generator[Piece, None, None]:
        """Those of the first track that has speech."""
        for number, track in enumerate(self.recording.tracks()):
            spoken = False
            for piece in self._track_pieces(track):
                spoken = True
                yield piece
            if spoken or not number:
                self.transcript.seconds = track.seconds  # exact, now that all has been decoded
            if spoken:
                return

    def add(self, piece: Piece, outcome: Outcome) -> list[Segment]:
        """Take a piece's outcome, and give the segments that are now final."""
        self.transcript.truncated |= outcome.truncated
        if not (self.transcript.segments or self._held):
            self.transcript.language = outcome.language or self.transcript.language
        if not self.options.names_speakers:
            return outcome.segments
        self._held += [replace(segment, speaker=piece.speaker) for segment in outcome.segments]
        return []

    def finish(self) -> list[Segment]:
        """The segments that were held."""
        if self.options.separate_channels:
            parts = (split_at_pauses(segment, _TURN_PAUSE_SECONDS) for segment in self._held)
            return sorted(itertools.chain(*parts), key=lambda segment: segment.start)
        if self._diarization and self.abilities.word_times:
            return label_segments(self._held, self._diarization.turns())
        return reletter(self._held, self._turns)

    def close(self) -> None:
        if self._diarization:
            self._diarization.close()

    def _track_pieces(self, track: Recording) -> Iterator[Piece]:
        cutting, timed = self.options.cutting, self.abilities.word_times
        if self.options.separate_channels:
            if not timed:  # then only a chunk's edges can show where a turn ends
                cutting = cutting or Cutting(silence=round(_TURN_PAUSE_SECONDS / FRAME_SECONDS))
            channels = track.split_channels()
            for number, (channel, speaker) in enumerate(zip(channels, letters(), strict=False)):
                for piece in self._channel_pieces(self.chunker.chunks(channel, cutting), speaker):
                    yield replace(piece, progress=(number + piece.progress) / len(channels))
            return
        if self.start_diarization is None:
            yield from self._channel_pieces(self.chunker.chunks(track, cutting))
            return
        diarization = self._diarization = self.start_diarization()
        if timed:
            overheard = Recording(track.seconds, lambda: _overheard(track, diarization))
            yield from self._channel_pieces(self.chunker.chunks(overheard, cutting))
            return
        # With no word times, the turns must be known before the chunks are cut.
        for block in track.blocks():
            diarization.hear(block)
        self._turns = diarization.turns()
        for piece in self._channel_pieces(self.chunker.chunks(track, cutting)):
            for part, speaker in cut_at_changes(piece.chunk, self._turns):
                yield replace(piece, chunk=part, speaker=speaker)

    def _channel_pieces(
        self, chunks: Generator[Chunk, None, None], speaker: str | None = None
    ) -> Iterator[Piece]:
        options, first = self.options, list[Chunk]()
        channel = Channel(options.assumed_language)
        with contextlib.closing(chunks):
            if self.abilities.detection and not (channel.language or options.multilingual):
                first, channel.sample = look_ahead(chunks)
            for chunk in itertools.chain(first, chunks):
                end = chunk.offset + chunk.seconds
                yield Piece(self, channel, chunk, speaker, end / max(end, self.transcript.seconds))


def _overheard(recording: Recording, diarization: Diarization) -> Iterator[Block]:
    """The recording's samples, which the diarization hears on their way."""
    for samples in recording.blocks():
        diarization.hear(samples)
        yield Block(samples[:, None], SAMPLE_RATE)
