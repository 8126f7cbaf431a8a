"""A client of /v1/realtime, which goes on in a new session if its connection drops."""

import base64
import contextlib
import json
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.sync.client import ClientConnection

from endpoint_handlers.console import Failure, note
from endpoint_handlers.live.connecting import Connector
from endpoint_handlers.live.sources import AudioSource
from endpoint_handlers.live.tape import Tape

Event = dict[str, Any]

# A new session would be closed for the same reason.
_FINAL_CODES = (CloseCode.NORMAL_CLOSURE, CloseCode.POLICY_VIOLATION, CloseCode.MESSAGE_TOO_BIG)
_HARMLESS_ERRORS = ("input_audio_buffer_commit_empty", "queue_full")  # the last closes with 1013
_ATTEMPTS = 8  # sessions in a row that get no further
_ONSET_SECONDS = 1  # the server finds a turn's start well within this long of it
# An update that changes nothing. Its answer shows that the server has heard all that came before.
_MARK = json.dumps({"type": "session.update", "session": {"type": "transcription"}})
_MARK_SECONDS = 5
_UNHEARD_SECONDS = 30  # the most that is sent ahead, or a backlog would fill the server's buffer


def append_event(audio: bytes) -> str:
    encoded = base64.b64encode(audio).decode()
    return json.dumps({"type": "input_audio_buffer.append", "audio": encoded})


class _Sender(threading.Thread):
    """Plays a tape into one session, and commits the open turn once the tape has stopped."""

    def __init__(self, socket: ClientConnection, tape: Tape) -> None:
        super().__init__(daemon=True)
        self._socket, self._tape = socket, tape
        self.sent = self._heard = tape.start
        self._marks: deque[int] = deque()
        self._closed = False

    def run(self) -> None:
        second, marked = self._tape.source.bytes_a_second, self.sent
        with contextlib.suppress(ConnectionClosed):
            while audio := self._take(second):
                self._socket.send(append_event(audio))
                if self.sent - marked >= _MARK_SECONDS * second:
                    self._marks.append(marked := self.sent)
                    self._socket.send(_MARK)
            # The reply to the clear shows that no more turns will come.
            for name in () if self._closed else ("commit", "clear"):
                self._socket.send(json.dumps({"type": f"input_audio_buffer.{name}"}))

    def _take(self, second: int) -> bytes:
        tape = self._tape

        def is_ready() -> bool:
            has_room = self.sent - self._heard < _UNHEARD_SECONDS * second
            return self._closed or (has_room if self.sent < tape.end else tape.stopped)

        with tape.changed:
            tape.changed.wait_for(is_ready)
            audio = b"" if self._closed else tape.read(self.sent, second)
            self.sent += len(audio)
        return audio

    def mark_answered(self) -> int:
        """The position up to which the server has now heard."""
        with self._tape.changed:
            self._heard = self._marks.popleft() if self._marks else self._heard
            self._tape.changed.notify_all()
        return self._heard

    def close(self) -> None:
        with self._tape.changed:
            self._closed = True
            self._tape.changed.notify_all()


class Transcription:
    def __init__(self, source: AudioSource, silence_ms: int, show: Callable[[Event], None]) -> None:
        self._tape, self._show = Tape(source), show
        detection = {"type": "server_vad", "silence_duration_ms": silence_ms}
        audio = {"input": {"format": source.describe(), "turn_detection": detection}}
        self._settings = {"type": "transcription", "audio": audio}
        self.failures = 0

    def run(self, connector: Connector) -> None:
        """Send the audio, and show each event until the last turn is complete."""
        tape, stalled = self._tape, 0
        try:
            while closed := self._session(connector, start := tape.start):
                stalled = stalled + 1 if tape.start == start else 0
                cause = closed.rcvd or "no connection"
                if stalled >= _ATTEMPTS or (closed.rcvd and closed.rcvd.code in _FINAL_CODES):
                    raise Failure(f"The session ended early: {cause}")
                note(f"The session was cut off ({cause}). Reconnecting, with no audio lost.")
        finally:
            tape.stop()
        if tape.error:
            raise tape.error

    def _session(self, connector: Connector, start: int) -> ConnectionClosed | None:
        with connector.connect() as socket:
            sender = _Sender(socket, self._tape)
            try:
                socket.send(json.dumps({"type": "session.update", "session": self._settings}))
                self._follow(socket, sender, start)
            except ConnectionClosed as closed:
                return closed
            finally:
                sender.close()
        return None

    def _follow(self, socket: ClientConnection, sender: _Sender, start: int) -> None:
        tape, second = self._tape, self._tape.source.bytes_a_second
        ends: dict[str, int | None] = {}  # of the turns that have no final text yet, where known
        cleared = False
        while ends or not cleared:
            event = self._receive(socket)
            kind, item = event["type"].rpartition(".")[2], event.get("item_id", "")
            if kind == "error" and event["error"].get("code") not in _HARMLESS_ERRORS:
                raise Failure(event["error"]["message"])
            if kind == "updated" and sender.ident:
                heard = sender.mark_answered()
                if not ends:  # so that hours of silence take no memory
                    tape.forget_before(heard - _ONSET_SECONDS * second)
                continue
            if kind == "updated":
                sender.start()
            elif kind in ("speech_started", "committed"):
                ends.setdefault(item, None)
            elif kind == "speech_stopped":
                ends[item] = start + event["audio_end_ms"] * second // 1000
            elif kind in ("completed", "failed"):
                tape.forget_before(ends.pop(item, None) or (sender.sent if cleared else 0))
                self.failures += kind == "failed"
            cleared |= kind == "cleared"
            self._show(event)

    def _receive(self, socket: ClientConnection) -> Event:
        while True:
            try:
                return dict(json.loads(socket.recv()))
            except KeyboardInterrupt:
                if self._tape.stopped:
                    raise
                self._tape.stop()
