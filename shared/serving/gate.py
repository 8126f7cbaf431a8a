"""What every request passes first: its id, the key, and the limits on queue and body.

A WebSocket counts as one request for as long as it is open.
"""

import asyncio
import hmac
import math
import re
import time
import uuid
from urllib.parse import unquote

from loguru import logger
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shared.errors import EngineStoppedError
from shared.serving.failures import ErrorReply, noted_failures
from shared.serving.keepalive import ReplyBroken
from shared.serving.metrics import Metrics
from shared.serving.settings import ServerSettings
from shared.settings import MEBIBYTE

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_PUBLIC_PAGES = ("/", "/health", "/docs", "/openapi.json", "/playground")
_KEY_SUBPROTOCOL = "openai-insecure-api-key."  # a browser cannot give a WebSocket headers
_FIRST_MESSAGES = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_UPGRADED = 101
_TURNED_AWAY = (401, 429)
_NO_KEY = "Send the API key as 'Authorization: Bearer KEY', or as 'X-API-Key: KEY'"
_QUEUE_FULL = "The queue is full. Try again shortly"


class RequestQueue:
    """Counts the requests that are uploading, waiting or running. Only the event loop uses it."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.requests = 0
        self.bytes = 0
        self.uploads_end = math.inf
        self.closed = asyncio.Event()

    def close(self) -> None:
        """Give uploads a deadline, or one that trickles in could delay a shutdown for ever."""
        self.uploads_end = time.monotonic() + self.settings.upload_timeout_seconds
        self.closed.set()


class Reservation:
    """One request's count and bytes in the queue. The bytes grow as its body arrives."""

    def __init__(self, queue: RequestQueue, receive: Receive) -> None:
        self._queue, self._receive = queue, receive
        self._reserved = self._received = 0
        self._uploading = True
        queue.requests += 1

    def reserve(self, size: int) -> None:
        queue, settings = self._queue, self._queue.settings
        if size > settings.body_megabytes * MEBIBYTE:
            raise HTTPException(413, f"The body is over the limit of {settings.body_megabytes} MiB")
        if not self._received and queue.requests > settings.queue_requests:
            raise HTTPException(429, _QUEUE_FULL)
        self.hold(max(size, self._reserved))

    def hold(self, size: int) -> None:
        """Count this many bytes as the request's, in place of those counted so far."""
        queue, more = self._queue, size - self._reserved
        if queue.bytes + more > queue.settings.queue_megabytes * MEBIBYTE:
            raise HTTPException(429, _QUEUE_FULL)
        queue.bytes += more
        self._reserved = size

    async def receive(self) -> Message:
        if not self._uploading:
            return await self._receive()
        seconds = self._queue.settings.upload_timeout_seconds
        left = self._queue.uploads_end - time.monotonic()
        try:
            async with asyncio.timeout(min(seconds, left)):
                message = await self._receive()
        except TimeoutError:
            if left < seconds:
                raise HTTPException(408, "The server is stopping. Send the request again") from None
            raise HTTPException(408, f"The upload stalled for {seconds} seconds") from None
        self._uploading = message.get("more_body", False)
        self._received += len(message.get("body", b""))
        if self._received > self._reserved:
            self.reserve(self._received)
        return message

    def release(self) -> None:
        self._queue.requests -= 1
        self._queue.bytes -= self._reserved


class Gate:
    def __init__(self, app: ASGIApp, queue: RequestQueue, metrics: Metrics) -> None:
        self._app, self._queue, self._metrics = app, queue, metrics
        self._key = queue.settings.api_key.encode()
        metrics.open_requests.set_function(lambda: queue.requests)
        metrics.open_bytes.set_function(lambda: queue.bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else str(uuid.uuid4())
        status, started = 0, time.perf_counter()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] in _FIRST_MESSAGES:
                status = message.get("status", _UPGRADED)
                message.setdefault("headers", [])
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        failures: list[ErrorReply] = []
        noted_failures.set(failures)
        with logger.contextualize(request=request_id):
            try:
                await self._admit(scope, headers, receive, send_with_id)
            except ReplyBroken:
                pass  # uvicorn drops a connection whose reply has not ended
            except Exception as error:
                response = ErrorReply.of(error).noted().response(scope["path"])
                if not status:
                    await response(scope, receive, send_with_id)
            if _is_queued(scope) or status in _TURNED_AWAY:
                outcome = failures[0] if failures else ErrorReply(status, "")
                self._record(scope, outcome.status, outcome.reason, time.perf_counter() - started)

    async def _admit(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        if self._key and not _is_public(scope):
            keys = _given_keys(scope, headers)
            if not any(hmac.compare_digest(key, self._key) for key in keys):
                raise HTTPException(401, _NO_KEY)
        if not _is_queued(scope):
            return await self._app(scope, receive, send)
        reservation = Reservation(self._queue, receive)
        try:
            reservation.reserve(int(headers.get("content-length", 0)))
            if scope["type"] == "websocket":
                self._check_socket(headers)
                scope.setdefault("state", {})["reservation"] = reservation
            else:
                receive = reservation.receive
            await self._app(scope, receive, send)
        finally:
            reservation.release()

    def _check_socket(self, headers: Headers) -> None:
        if self._queue.closed.is_set():
            raise EngineStoppedError("The server is stopping")
        # CORS does not cover WebSockets: a browser connects from any page, and only says which.
        origin = headers.get("origin", "").lower()
        hosts = [headers.get(name, "").lower() for name in ("host", "x-forwarded-host")]
        is_own = origin.partition("://")[2] in filter(None, hosts)
        if origin and not (is_own or {origin, "*"} & {*self._queue.settings.cors_origins}):
            raise HTTPException(403, "This page's origin is not in CORS_ORIGINS")

    def _record(self, scope: Scope, status: int, reason: str, seconds: float) -> None:
        # A path that is no route's is the client's own text, and would add labels without end.
        route = scope["path"] if scope["path"] in self._metrics.routes else "other"
        self._metrics.requests.labels(route, status).inc()
        # A session lasts as long as its client likes, and a flood of instant refusals would
        # make an overloaded server look fast.
        if status not in (_UPGRADED, *_TURNED_AWAY):
            self._metrics.seconds.labels(route).observe(seconds)
        method, why = scope.get("method", "WebSocket"), reason and f": {reason}"
        fields = {"method": method, "route": route, "status": status, "seconds": round(seconds, 3)}
        logger.bind(**fields).info("{} {} {} in {:.3f} s{}", method, route, status, seconds, why)


def _is_public(scope: Scope) -> bool:
    is_page = scope["path"] in _PUBLIC_PAGES or scope["path"].startswith("/playground/")
    return bool(is_page and scope.get("method") in ("GET", "HEAD"))


def _is_queued(scope: Scope) -> bool:
    return bool(scope["type"] == "websocket" or scope["method"] == "POST")


def _given_keys(scope: Scope, headers: Headers) -> list[bytes]:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    keys = [key.encode("latin-1").strip()] if scheme.lower() == "bearer" else []
    # A private endpoint's gateway takes Authorization for the Hub token.
    keys += [key.encode("latin-1").strip() for key in headers.getlist("x-api-key")]
    for protocol in scope.get("subprotocols", ()):
        if protocol.startswith(_KEY_SUBPROTOCOL):
            # A subprotocol cannot hold characters such as / and =, so they come percent-encoded.
            key = protocol.removeprefix(_KEY_SUBPROTOCOL)
            keys += [key.encode(), unquote(key).encode()]
    return keys
