"""A client of /v1/realtime."""

import base64
import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from endpoint_handlers.client.parameters import form_fields
from endpoint_handlers.client.remote import (
    choose_token,
    error_message,
    parse_url,
    safe_message,
    shown_url,
)
from endpoint_handlers.console import Failure
from endpoint_handlers.live.sources import AudioSource

Event = dict[str, Any]

_ADVICE = {
    401: "Set ENDPOINT_TOKEN.",
    403: "Check --url and the token. Only a speech model on the project's server has this route.",
    404: "Check --url. Only a speech model on the project's server has this route.",
}


def append_event(audio: bytes) -> str:
    encoded = base64.b64encode(audio).decode()
    return json.dumps({"type": "input_audio_buffer.append", "audio": encoded})


@contextlib.contextmanager
def connected(url: str, token: str | None, parameters: Event) -> Iterator[ClientConnection]:
    """`url` is the server's root, its /v1 or the route itself."""
    text = url.strip()
    address = parse_url(f"http{text[2:]}" if text.startswith("ws") else text)
    token = choose_token(address, token)
    root = address.path.rstrip("/").removesuffix("/realtime").removesuffix("/v1")
    scheme = address.scheme.replace("http", "ws")
    address = address.copy_with(scheme=scheme, path=f"{root}/v1/realtime")
    shown, query = shown_url(address), form_fields(parameters)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        socket = connect(str(address.copy_merge_params(query)), additional_headers=headers)
    except InvalidStatus as refusal:
        response, status = refusal.response, refusal.response.status_code
        said = safe_message(error_message(response.body, response.reason_phrase), token)
        message = f"{shown} answered: {said} (HTTP {status}). {_ADVICE.get(status, '')}"
        raise Failure(message.strip()) from None
    except (OSError, WebSocketException) as error:
        raise Failure(f"Could not connect to {shown}: {error}") from None
    with socket:
        yield socket


class _Sender(threading.Thread):
    def __init__(self, socket: ClientConnection, source: AudioSource) -> None:
        super().__init__(daemon=True)  # it may be waiting for standard input at the end
        self._socket, self._source = socket, source
        self._lock = threading.Lock()
        self.finished = False
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            for message in self._source.paced():
                with self._lock:
                    if self.finished:
                        return
                    self._socket.send(append_event(message))
        except ConnectionClosed:
            return
        except Exception as error:
            self.error = Failure(str(error))
        self.finish()

    def finish(self) -> None:
        """Commit the open turn. The reply to the clear then shows that no more turns will come."""
        with self._lock, contextlib.suppress(ConnectionClosed):
            if not self.finished:
                self.finished = True
                for name in ("commit", "clear"):
                    self._socket.send(json.dumps({"type": f"input_audio_buffer.{name}"}))


def transcribe(
    socket: ClientConnection, source: AudioSource, silence_ms: int, show: Callable[[Event], None]
) -> int:
    """Send the audio, and show each event until the last turn is complete. Counts the failures."""
    detection = {"type": "server_vad", "silence_duration_ms": silence_ms}
    audio = {"input": {"format": source.describe(), "turn_detection": detection}}
    update = {"type": "session.update", "session": {"type": "transcription", "audio": audio}}
    sender, open_items, failures, cleared = _Sender(socket, source), 0, 0, False
    socket.send(json.dumps(update))
    while open_items or not cleared:
        try:
            event = json.loads(socket.recv())
        except ConnectionClosed as closed:
            raise Failure(f"The session ended early: {closed.rcvd or 'no connection'}") from None
        except KeyboardInterrupt:
            if sender.finished:
                raise
            sender.finish()
            continue
        kind = event["type"].rpartition(".")[2]
        if kind == "error" and event["error"].get("code") != "input_audio_buffer_commit_empty":
            raise Failure(event["error"]["message"])
        if kind == "updated":
            sender.start()
        open_items += (kind == "committed") - (kind in ("completed", "failed"))
        failures += kind == "failed"
        cleared |= kind == "cleared"
        show(event)
    if sender.error:
        raise sender.error
    return failures
