"""Drive one live session: its socket, its work on threads, and its limits."""

import asyncio
import contextlib
import io
import json
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from starlette import status
from starlette.exceptions import HTTPException
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from shared.cancellation import Cancellation
from shared.errors import RequestError
from shared.serving.calls import on_thread
from shared.serving.failures import ErrorReply
from shared.serving.gate import RequestQueue, Reservation
from shared.serving.json_reader import read_json_body
from shared.serving.live_load import (
    FAST_SENDER_PRIORITY,
    FINAL_PRIORITY,
    PARTIAL_PRIORITY,
    PartialSlots,
    SlotClaim,
    TokenBucket,
)
from shared.serving.metrics import LiveMetrics
from shared.settings import MEBIBYTE
from shared.speech.family import Outcome
from shared.speech.live.session import Event, Session, TurnChunk, server_event
from shared.speech.pipeline import SpeechPipeline
from shared.values import well_formed

_MESSAGE_COST = 256  # bytes that a waiting message counts for, beyond its length
# With this much audio to decode, further messages wait unparsed, since samples would be larger.
_MAX_BACKLOG_SECONDS = 60
_STEP_SECONDS = 0.01  # of CPU time spent on messages before their events are sent
_LONGEST_EVENT_ID = 512
# The share of a core that a session's messages may take. More would keep the GIL from the model.
_HOST_SHARE, _HOST_BURST_SECONDS = 0.1, 0.5
# Final decodings go before files while a session sends at most this many seconds of audio a second.
_URGENT_PACE, _URGENT_BURST_SECONDS = 1.25, 30.0
_LEAST_TURN_SECONDS = 1.0  # a shorter turn counts as this much audio


@dataclass(frozen=True)
class LiveServer:
    """What all sessions share."""

    pipeline: SpeechPipeline
    threads: ThreadPoolExecutor
    queue: RequestQueue
    slots: PartialSlots
    metrics: LiveMetrics


@dataclass(frozen=True)
class _TurnInFlight:
    turn: TurnChunk
    claim: SlotClaim
    outcome: asyncio.Future[Outcome]
    started: float


class _SessionDropped(Exception):
    """Ends a session at once."""

    def __init__(self, error: Event, close_code: int) -> None:
        self.error, self.close_code = error, close_code


def _details(error: BaseException, code: str | None = None) -> dict[str, Any]:
    details = ErrorReply.of(error).body(openai=True)["error"]
    return {**details, "code": code or getattr(error, "code", None)}


def _error_event(error: BaseException, code: str | None = None, cause: Any = None) -> Event:
    event_id = well_formed(cause[:_LONGEST_EVENT_ID]) if isinstance(cause, str) else None
    return server_event("error", error={**_details(error, code), "event_id": event_id})


class LiveConnection:
    """One task reads the socket into an inbox. Only the other touches the session."""

    def __init__(self, server: LiveServer, socket: WebSocket, session: Session) -> None:
        self._server, self._socket, self._session = server, socket, session
        self._settings = server.queue.settings
        self._reservation: Reservation = socket.state.reservation
        self._inbox: deque[str | None] = deque()  # None stands for a binary message
        self._handling: Iterator[list[Event]] | None = None  # the first message in the inbox
        self._received_bytes = self._handled_bytes = 0  # each is written by one thread at a time
        self._wake = asyncio.Event()
        self._running: _TurnInFlight | None = None
        self._closing: tuple[int, str] | None = None  # the code and reason, once input has ended
        self._host_time = TokenBucket(_HOST_SHARE, _HOST_BURST_SECONDS)
        self._urgent_audio = TokenBucket(_URGENT_PACE, _URGENT_BURST_SECONDS)

    async def run(self) -> None:
        work, read = asyncio.create_task(self._work()), asyncio.create_task(self._read())
        stop = asyncio.create_task(self._server.queue.closed.wait())
        stop.add_done_callback(lambda _: self._end(status.WS_1001_GOING_AWAY, "server_stopping"))
        try:
            done, _ = await asyncio.wait([work, read], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (work, read, stop):
                task.cancel()
            self._cancel()
            self._server.slots.withdraw(self._wake)
        with contextlib.suppress(WebSocketDisconnect):
            try:
                await asyncio.gather(*done)
            except _SessionDropped as dropped:
                await self._send([dropped.error])
                self._closing = dropped.close_code, dropped.error["error"]["code"]
            code, reason = self._closing or (status.WS_1000_NORMAL_CLOSURE, "")
            await self._write({"type": "websocket.close", "code": code, "reason": reason})

    def _end(self, code: int, reason: str) -> None:
        """Take no more input, complete the open turn, and close."""
        self._closing = self._closing or (code, reason)
        self._wake.set()

    async def _send(self, events: list[Event]) -> None:
        for event in events:
            await self._write({"type": "websocket.send", "text": json.dumps(event)})

    async def _write(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._settings.send_timeout_seconds):
                await self._socket.send(message)
        except (RuntimeError, TimeoutError):  # uvicorn has closed it, or the client does not read
            raise WebSocketDisconnect from None

    async def _read(self) -> None:
        while True:
            try:
                async with asyncio.timeout(self._settings.live.idle_seconds):
                    message = await self._socket.receive()
            except TimeoutError:
                self._end(status.WS_1000_NORMAL_CLOSURE, "session_idle")
                continue
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect(message["code"])
            if not self._closing:
                self._accept(message.get("text"))

    def _accept(self, text: str | None) -> None:
        waiting = self._received_bytes - self._handled_bytes + _size(text)
        limit = self._settings.live.buffer_mb
        if waiting > limit * MEBIBYTE:
            advice = f"Over {limit} MiB of messages are waiting. Send audio at its real pace"
            error = _error_event(RequestError(advice), "input_audio_buffer_full")
            raise _SessionDropped(error, status.WS_1008_POLICY_VIOLATION)
        try:
            self._reservation.hold(waiting)
        except HTTPException as full:
            error = _error_event(full, "queue_full")
            raise _SessionDropped(error, status.WS_1013_TRY_AGAIN_LATER) from None
        self._received_bytes += _size(text)
        self._inbox.append(text)
        self._wake.set()

    async def _work(self) -> None:
        session, ended = self._session, False
        await self._send([session.created()])
        while True:
            self._wake.clear()
            events = self._collect()
            if self._can_step():
                await self._send(events)
                await asyncio.sleep(self._host_time.seconds_overdrawn())
                events, seconds = await on_thread(self._server.threads, self._step)
                self._host_time.spend(seconds)
                self._reservation.hold(self._received_bytes - self._handled_bytes)
            if self._closing and not (self._inbox or ended):
                events, ended = events + session.end(), True
            self._start_next()
            await self._send(events)
            if ended and not self._running:
                return
            if not self._can_step():
                await self._wake.wait()

    def _can_step(self) -> bool:
        return bool(self._inbox) and self._session.backlog_seconds < _MAX_BACKLOG_SECONDS

    def _step(self) -> tuple[list[Event], float]:
        """On a thread: handle messages for a moment. Gives the events and the processor time."""
        events: list[Event] = []
        started = time.thread_time()
        while self._can_step() and time.thread_time() - started < _STEP_SECONDS:
            self._handling = self._handling or self._handle(self._inbox[0])
            if (more := next(self._handling, None)) is None:
                self._handling = None
                self._handled_bytes += _size(self._inbox.popleft())
            events += more or []
        return events, time.thread_time() - started

    def _handle(self, text: str | None) -> Iterator[list[Event]]:
        event: Event = {}
        try:
            if text is None:
                raise RequestError("Send each event as JSON text, with its audio in base64")
            event = read_json_body(io.BytesIO(text.encode()), self._settings.json_limits)
            yield from self._session.receive(event)
        except Exception as error:
            yield [_error_event(error, cause=event.get("event_id"))]

    def _start_next(self) -> None:
        session, slots = self._session, self._server.slots
        if self._running and not session.wants(self._running.turn):
            self._cancel()
        if self._running:
            return
        if turn := session.next_final():
            slots.withdraw(self._wake)
            urgent = self._urgent_audio.left() > 0
            self._urgent_audio.spend(max(turn.chunk.seconds, _LEAST_TURN_SECONDS))
            self._start(turn, FINAL_PRIORITY if urgent else FAST_SENDER_PRIORITY)
        elif self._closing or self._urgent_audio.left() <= 0 or not session.partial_is_due:
            slots.withdraw(self._wake)
        elif slots.has_room(self._wake) and (turn := session.next_partial()):
            self._start(turn, PARTIAL_PRIORITY)

    def _start(self, turn: TurnChunk, priority: int) -> None:
        server, claim = self._server, SlotClaim(priority, Cancellation())
        options = replace(turn.options, priority=priority)

        def decode() -> Outcome:
            return claim.cancellation.run(
                lambda: server.pipeline.transcribe_chunk(turn.chunk, options)
            )

        def release(outcome: asyncio.Future[Outcome]) -> None:
            if not turn.final:
                dropped = outcome.cancelled() or outcome.exception()
                server.metrics.partials.labels("dropped" if dropped else "decoded").inc()
            server.slots.remove(claim)  # first, so that a session that has waited goes next
            self._wake.set()

        server.slots.add(claim)
        outcome = asyncio.ensure_future(on_thread(server.threads, decode))
        outcome.add_done_callback(release)
        self._running = _TurnInFlight(turn, claim, outcome, time.monotonic())

    def _cancel(self) -> None:
        if running := self._running:
            running.claim.cancellation.cancel()
            running.outcome.cancel()
            self._running = None

    def _collect(self) -> list[Event]:
        """The events that follow from a decoding that has ended."""
        running, server = self._running, self._server
        if not (running and running.outcome.done()):
            return []
        self._running, turn = None, running.turn
        if error := running.outcome.exception():
            dropped = isinstance(error, CancelledError) and not turn.final
            return [] if dropped else self._session.fail(turn, _details(error))
        if turn.final:
            server.pipeline.audio_seconds += turn.chunk.seconds
            server.metrics.final_seconds.observe(time.monotonic() - running.started)
        return self._session.finish(turn, running.outcome.result())


def _size(text: str | None) -> int:
    return _MESSAGE_COST + (text.__sizeof__() if text else 0)
