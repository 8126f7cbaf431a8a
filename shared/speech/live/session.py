"""One live session: a client's events in, the server's events and chunks to decode out.

It has no socket, clock or thread. Whoever drives it decodes its jobs and reports their outcomes.
"""

import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shared import values
from shared.audio import SAMPLE_RATE
from shared.audio.chunks import Chunk
from shared.audio.cuts import FRAME_SECONDS
from shared.audio.inputs import Base64Error, decode_base64
from shared.errors import RequestError
from shared.speech import quality
from shared.speech.engine import SpeechOptions
from shared.speech.family import Outcome
from shared.speech.formats import logprobs_field
from shared.speech.live import beta
from shared.speech.live.agreement import Agreement
from shared.speech.live.config import ConfigReader, SessionConfig
from shared.speech.live.stream import AudioStream, Frame
from shared.speech.live.turns import Cut, Mark, Started, Stopped, Turns

Event = dict[str, Any]

_BUFFER, _TRANSCRIPTION = "input_audio_buffer.", "conversation.item.input_audio_transcription."
_SESSION, _BETA_SESSION = "session.", "transcription_session."
_CLIENT_EVENTS = (
    *(f"{_SESSION}update", f"{_BETA_SESSION}update"),
    *(f"{_BUFFER}append", f"{_BUFFER}commit", f"{_BUFFER}clear"),
)

# New speech between partial decodings. They come faster until the first words are out.
_FIRST_PARTIAL_SECONDS, _EARLY_PARTIAL_SECONDS, _PARTIAL_SECONDS = 1.0, 0.5, 1.0
# A partial decoding has no retries, so only this limit ends a loop.
_PARTIAL_SPARE_TOKENS, _PARTIAL_TOKENS_A_SECOND = 12, 12
_LANGUAGE_SECONDS = 3.0  # the language of a shorter turn is too often wrong to be kept


class EmptyBufferError(RequestError):
    code = "input_audio_buffer_commit_empty"


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def server_event(kind: str, **fields: Any) -> Event:
    return {"type": kind, "event_id": _new_id("event"), **fields}


@dataclass(eq=False)
class _Item:
    """A turn. One that the client commits may have any number of chunks."""

    id: str = field(default_factory=lambda: _new_id("item"))
    seconds: float = 0.0
    texts: list[str] = field(default_factory=list)
    languages: dict[str, None] = field(default_factory=dict)
    logprobs: list[dict[str, Any]] | None = None
    has_deltas: bool = False
    truncated: bool = False
    error: dict[str, Any] | None = None

    def event(self, name: str, **fields: Any) -> Event:
        return server_event(_TRANSCRIPTION + name, item_id=self.id, content_index=0, **fields)

    def delta(self, text: str) -> Iterator[Event]:
        if text := text if self.has_deltas else text.lstrip():
            self.has_deltas = True
            yield self.event("delta", delta=text)

    def last_event(self) -> Event:
        if self.error:
            return self.event("failed", error=self.error)
        return self.event(
            "completed",
            transcript="".join(self.texts).strip(),
            usage={"type": "duration", "seconds": round(self.seconds, 3)},
            languages=[{"code": code} for code in self.languages],
            logprobs=self.logprobs,
            **({"truncated": True} if self.truncated else {}),
        )


@dataclass(eq=False)
class TurnChunk:
    """A chunk to decode: for its final text, or for partial text while it still grows."""

    chunk: Chunk
    options: SpeechOptions
    final: bool
    item: _Item
    agreement: Agreement


class Session:
    def __init__(
        self, reader: ConfigReader, config: SessionConfig, detector: Any, *, is_beta: bool = False
    ) -> None:
        """`is_beta` decides the first event. An update is answered in the form that it came in."""
        self._is_beta = is_beta
        self._id, self._reader, self._config = _new_id("sess"), reader, config
        self._stream = AudioStream(detector, config.format)
        self._turns = Turns(config.turn_detection)
        self._item = _Item()
        self._previous_id: str | None = None
        self._agreement, self._partial_frames = Agreement(), 0
        self._language: str | None = None  # the latest that was detected
        # In order: the chunks that await their final text, and each item after its last chunk.
        self._pending: deque[TurnChunk | _Item] = deque()

    def created(self) -> Event:
        return self._described(
            f"{_BETA_SESSION if self._is_beta else _SESSION}created", flat=self._is_beta
        )

    def receive(self, event: Mapping[str, Any]) -> Iterator[list[Event]]:
        """Pauses after each second of audio. Raises RequestError for an event that is refused."""
        name = values.to_choice("type", event.get("type"), _CLIENT_EVENTS)
        kind = name.rpartition(".")[2]
        if kind == "append":
            content, audio_format = _read_audio(event.get("audio")), self._stream.format
            second = audio_format.rate * audio_format.sample_bytes
            for start in range(0, len(content), second):
                yield list(self._hear(self._stream.append(content[start : start + second])))
        elif kind == "update":
            yield list(self._update(name, event.get("session")))
        elif kind == "clear":
            yield [self._clear()]
        else:
            yield list(self._hear(self._stream.flush()))
            if not (self._turns.seconds or self._item.seconds):
                raise EmptyBufferError("There is no audio to commit")
            yield list(self._apply([self._turns.commit()]))

    def end(self) -> list[Event]:
        """Commit the open turn, if it holds speech."""
        events, turns = list(self._hear(self._stream.flush())), self._turns
        if turns.speaking:
            events += self._apply([Stopped(turns.position), turns.commit()])
        elif self._item.texts or self._has_chunks(self._item) or (turns.in_turn and turns.peek()):
            events += self._apply([turns.commit()])
        return events

    @property
    def backlog_seconds(self) -> float:
        """The audio that awaits its final text."""
        return sum(job.chunk.seconds for job in self._pending if isinstance(job, TurnChunk))

    def next_final(self) -> TurnChunk | None:
        """Chunks are decoded one at a time, since each may tell the language of the next."""
        if not (self._pending and isinstance(job := self._pending[0], TurnChunk)):
            return None
        job.options = self._with_language(job.options)
        return job

    @property
    def partial_is_due(self) -> bool:
        if self._pending or not self._turns.in_turn:
            return False
        if self._agreement.sent and self._turns.may_be_ending:
            return False  # the final decoding would have to wait for it
        wait = _PARTIAL_SECONDS if self._agreement.sent else _EARLY_PARTIAL_SECONDS
        fresh = (self._turns.heard_until - self._partial_frames) * FRAME_SECONDS
        return fresh >= (wait if self._partial_frames else _FIRST_PARTIAL_SECONDS)

    def next_partial(self) -> TurnChunk | None:
        self._partial_frames = self._turns.heard_until
        if (chunk := self._turns.peek()) is None:
            return None
        options = self._with_language(self._config.options)
        sayable = _PARTIAL_SPARE_TOKENS + round(_PARTIAL_TOKENS_A_SECOND * chunk.seconds)
        options = replace(
            options,
            beams=1,
            temperature=0.0,
            max_new_tokens=min(options.max_new_tokens, sayable),
            segment_times=False,
            retries=False,
            multilingual=False,  # too little has been said to tell a change of language
        )
        return TurnChunk(chunk, options, False, self._item, self._agreement)

    def wants(self, job: TurnChunk) -> bool:
        """False once the job's audio has been cleared, or a partial one's has been cut."""
        return job in self._pending if job.final else job.agreement is self._agreement

    def finish(self, job: TurnChunk, outcome: Outcome) -> list[Event]:
        text, item = "".join(segment.text for segment in outcome.segments), job.item
        if not job.final:
            is_loop = outcome.truncated and quality.loop_start([*map(ord, text)]) is not None
            return [] if is_loop else list(item.delta(job.agreement.update(text)))
        item.truncated |= outcome.truncated
        if scores := logprobs_field(outcome.segments, job.options).get("logprobs"):
            item.logprobs = (item.logprobs or []) + scores
        if text.strip():
            item.texts.append(text)
            if language := outcome.language:
                item.languages[language] = None
                if job.options.language is None and job.chunk.seconds >= _LANGUAGE_SECONDS:
                    self._language = language
        self._pending.remove(job)
        return [*item.delta(job.agreement.finish(text)), *self._complete()]

    def fail(self, job: TurnChunk, error: dict[str, Any]) -> list[Event]:
        if not job.final:
            return []
        job.item.error = error
        self._pending.remove(job)
        return list(self._complete())

    def _described(self, kind: str, *, flat: bool) -> Event:
        session = {"id": self._id, "object": "realtime.transcription_session"}
        if flat:
            return server_event(kind, session=session | beta.describe(self._config))
        session |= {"type": "transcription", **self._config.describe()}
        return server_event(kind, session=session)

    def _with_language(self, options: SpeechOptions) -> SpeechOptions:
        if options.language or options.multilingual:
            return options
        return replace(options, expected_language=self._language or options.expected_language)

    def _has_chunks(self, item: _Item) -> bool:
        return any(isinstance(job, TurnChunk) and job.item is item for job in self._pending)

    def _update(self, name: str, session: Any) -> Iterator[Event]:
        flat = beta.is_beta(session) or name.startswith(_BETA_SESSION)
        read = beta.updated if flat else ConfigReader.updated
        config = read(self._reader, self._config, session)
        if config.format != self._config.format:
            self._stream.reset(config.format)
        if config.options.languages != self._config.options.languages:
            self._language = None
        self._config = config
        yield self._described(f"{name}d", flat=flat)
        yield from self._apply(self._turns.configure(config.turn_detection))

    def _clear(self) -> Event:
        self._stream.reset(self._stream.format)
        self._turns.clear(sum(len(frame) for frame, _ in self._stream.flush()))
        kept = (job for job in self._pending if getattr(job, "item", None) is not self._item)
        self._pending, self._item = deque(kept), _Item()
        self._agreement, self._partial_frames = Agreement(), 0
        return server_event(f"{_BUFFER}cleared")

    def _hear(self, frames: Iterable[Frame]) -> Iterator[Event]:
        for frame, voice in frames:
            yield from self._apply(self._turns.hear(frame, voice))

    def _apply(self, marks: Iterable[Mark]) -> Iterator[Event]:
        for mark in marks:
            if isinstance(mark, Cut):
                yield from self._queue(mark)
                continue
            name, time = ("started", "start") if isinstance(mark, Started) else ("stopped", "end")
            when = {f"audio_{time}_ms": mark.sample * 1000 // SAMPLE_RATE}
            yield server_event(f"{_BUFFER}speech_{name}", item_id=self._item.id, **when)

    def _queue(self, cut: Cut) -> Iterator[Event]:
        item = self._item
        item.seconds += cut.seconds
        if cut.chunk:
            self._pending.append(
                TurnChunk(cut.chunk, self._config.options, True, item, self._agreement)
            )
        self._agreement, self._partial_frames = Agreement(), 0
        if cut.ends_turn:
            ids = {"item_id": item.id, "previous_item_id": self._previous_id}
            self._pending.append(item)
            self._item, self._previous_id = _Item(), item.id
            yield server_event(f"{_BUFFER}committed", **ids)
            yield from self._complete()

    def _complete(self) -> Iterator[Event]:
        while self._pending and isinstance(item := self._pending[0], _Item):
            self._pending.popleft()
            yield item.last_event()


def _read_audio(value: Any) -> bytes:
    try:
        if isinstance(value, str):
            return decode_base64(value)
    except Base64Error:
        pass
    raise RequestError("audio must be a string of base64", parameter="audio")
