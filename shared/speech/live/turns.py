"""Find where turns start and stop in a stream of frames, and cut their audio into chunks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shared.audio import SAMPLE_RATE, cuts
from shared.audio.chunks import Chunk
from shared.audio.decode import Samples
from shared.audio.levels import evened, loudness


def _frames(milliseconds: float) -> int:
    return math.ceil(milliseconds / (1000 * cuts.FRAME_SECONDS))


# Well within the model's 30 s, since the wait for a final text grows with its chunk.
LONGEST_CHUNK = _frames(20_000)
_SHORTEST_REST = _frames(2000)  # after a cut, since a model finds phantom words in a scrap
_MOST_SILENCE = _frames(2000)  # given to the model after a chunk's speech
_HYSTERESIS = 0.15  # Silero's own: silence begins this far below the threshold


@dataclass(frozen=True)
class TurnDetection:
    """OpenAI's `server_vad`, with its defaults."""

    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500


@dataclass(frozen=True)
class Started:
    sample: int


@dataclass(frozen=True)
class Stopped:
    sample: int


@dataclass(frozen=True)
class Cut:
    """Audio that has left the buffer. `chunk` is None if it holds no speech."""

    chunk: Chunk | None
    seconds: float
    ends_turn: bool


Mark = Started | Stopped | Cut


class Turns:
    """The input audio buffer. With no `detection`, only a commit ends a turn."""

    def __init__(self, detection: TurnDetection | None) -> None:
        self._detection = detection
        self._audio: list[Samples] = []
        self._voice: list[float] = []
        self._start = self.position = 0  # the samples at which the buffer begins and ends
        self._stopped_at = 0
        self._run = 0  # frames of speech before a turn, or of silence within one
        self.speaking = False

    @property
    def seconds(self) -> float:
        return (self.position - self._start) / SAMPLE_RATE

    @property
    def in_turn(self) -> bool:
        return self.speaking or self._detection is None

    @property
    def may_be_ending(self) -> bool:
        return self.speaking and self._run > 0

    @property
    def heard_until(self) -> int:
        """The buffer's frames up to the last one with speech."""
        voiced = np.flatnonzero(np.array(self._voice) >= self._least_voice)
        return int(voiced[-1]) + 1 if len(voiced) else 0

    @property
    def _least_voice(self) -> float:
        return min(cuts.SPEECH, self._detection.threshold if self._detection else 1)

    def configure(self, detection: TurnDetection | None) -> Iterator[Mark]:
        switched = (detection is None) != (self._detection is None)
        self._detection = detection
        if switched:
            self._run, self.speaking = 0, False
            if detection and self.peek():
                yield self._begin()

    def hear(self, frame: Samples, voice: float) -> Iterator[Mark]:
        self._audio.append(frame)
        self._voice.append(voice)
        self.position += len(frame)
        if detection := self._detection:
            follow = self._follow_turn if self.speaking else self._await_turn
            yield from follow(detection, voice)
        if len(self._voice) >= LONGEST_CHUNK:
            yield from self._cut_at_pause()

    def commit(self) -> Cut:
        self._run, self.speaking = 0, False
        return self._take(len(self._voice), ends_turn=True)

    def clear(self, unheard: int) -> None:
        """Drop the buffer, and count `unheard` more samples as having passed."""
        self.commit()
        self._start = self.position = self.position + unheard

    def peek(self) -> Chunk | None:
        """The speech in the buffer so far."""
        return self._chunk(len(self._voice))

    def _begin(self) -> Started:
        self._run, self.speaking = 0, True
        return Started(max(self._start, self._stopped_at))

    def _await_turn(self, detection: TurnDetection, voice: float) -> Iterator[Mark]:
        self._run = self._run + 1 if voice >= detection.threshold else 0
        self._drop(len(self._voice) - self._run - _frames(detection.prefix_padding_ms))
        if self._run >= cuts.SHORTEST_SPEECH:
            yield self._begin()

    def _follow_turn(self, detection: TurnDetection, voice: float) -> Iterator[Mark]:
        threshold = detection.threshold
        if voice >= threshold:
            self._run = 0
        elif self._run or voice < max(threshold - _HYSTERESIS, threshold / 2):
            self._run += 1
        if self._run >= max(1, _frames(detection.silence_duration_ms)):
            # The detector is late at soft beginnings, so the end of this silence may already
            # hold the next turn's first sound. It stays in the buffer as that turn's padding.
            kept = min(self._run // 2, _frames(detection.prefix_padding_ms), len(self._voice))
            self._run, self.speaking, self._stopped_at = 0, False, self.position
            yield Stopped(self.position)
            yield self._take(len(self._voice) - kept, ends_turn=True)

    def _cut_at_pause(self) -> Iterator[Mark]:
        voice, levels = np.array(self._voice, np.float32), loudness(np.concatenate(self._audio))
        count = cuts.best_cut(voice, levels, LONGEST_CHUNK // 2, LONGEST_CHUNK - _SHORTEST_REST)
        # Unbroken speech becomes several turns, or its final text would never come. But a cut in
        # the silence that is about to end this turn would begin an empty one.
        ends_turn = self.speaking and count < len(voice) - self._run
        cut = self._take(count, ends_turn=ends_turn)
        if ends_turn:
            yield from (Stopped(self._start), cut, Started(self._start))
        else:
            yield cut

    def _take(self, count: int, *, ends_turn: bool) -> Cut:
        chunk, start = self._chunk(count), self._start
        self._drop(count)
        return Cut(chunk, (self._start - start) / SAMPLE_RATE, ends_turn)

    def _drop(self, count: int) -> None:
        if count > 0:
            self._start += sum(map(len, self._audio[:count]))
            del self._audio[:count], self._voice[:count]

    def _chunk(self, count: int) -> Chunk | None:
        voice = np.array(self._voice[:count], np.float32)
        # What a client's lower threshold calls speech must reach the model too.
        spans = cuts.speech_spans(np.where(voice >= self._least_voice, np.float32(1), voice))
        if not spans:
            return None
        first = 0 if self._detection else cuts.DEFAULT_CUTTING.lead_to_skip(spans[0][0])
        last = min(count, spans[-1][1] + _MOST_SILENCE)
        start = self._start + sum(map(len, self._audio[:first]))
        voice = voice[first:last]
        return Chunk(start, evened(np.concatenate(self._audio[first:last]), voice), voice)
