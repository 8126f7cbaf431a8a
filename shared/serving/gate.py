"""What every request passes first: its id, the key, and the limits on queue and body."""

import asyncio
import hmac
import math
import re
import time
import uuid

from loguru import logger
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shared.serving.failures import Failure
from shared.serving.metrics import Metrics
from shared.serving.settings import ServerSettings
from shared.settings import MEBIBYTE

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_OPEN_PAGES = ("/", "/health", "/docs", "/openapi.json", "/playground")


class Queue:
    """Counts the requests that are uploading, waiting or running. Only the event loop uses it."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.requests = 0
        self.bytes = 0
        self.uploads_end = math.inf

    def close(self) -> None:
        """At a shutdown. Otherwise an upload that trickles in could hold it for ever."""
        self.uploads_end = time.monotonic() + self.settings.upload_timeout_seconds


class _Place:
    """One request's place in the queue, which grows as its body arrives."""

    def __init__(self, queue: Queue, receive: Receive) -> None:
        self._queue, self._receive = queue, receive
        self._reserved = self._received = 0
        self._uploading = True
        queue.requests += 1

    def reserve(self, size: int) -> None:
        queue, settings = self._queue, self._queue.settings
        if size > settings.body_megabytes * MEBIBYTE:
            raise HTTPException(413, f"The body is over the limit of {settings.body_megabytes} MiB")
        more = max(0, size - self._reserved)
        too_big = queue.bytes + more > settings.queue_megabytes * MEBIBYTE
        if too_big or (not self._received and queue.requests > settings.queue_requests):
            raise HTTPException(429, "The queue is full. Try again shortly")
        queue.bytes += more
        self._reserved += more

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

    def leave(self) -> None:
        self._queue.requests -= 1
        self._queue.bytes -= self._reserved


class Gate:
    def __init__(self, app: ASGIApp, queue: Queue, metrics: Metrics) -> None:
        self._app, self._queue, self._metrics = app, queue, metrics
        self._key = queue.settings.api_key.encode()
        metrics.open_requests.set_function(lambda: queue.requests)
        metrics.open_bytes.set_function(lambda: queue.bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else str(uuid.uuid4())
        status, started = 0, time.perf_counter()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        with logger.contextualize(request=request_id):
            try:
                await self._admit(scope, headers, receive, send_with_id)
            except Exception as error:
                response = Failure.of(error).response(scope["path"])
                if not status:
                    await response(scope, receive, send_with_id)
            if scope["method"] == "POST":
                self._record(scope, status, time.perf_counter() - started)

    async def _admit(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        is_open = scope["method"] in ("GET", "HEAD") and scope["path"] in _OPEN_PAGES
        if self._key and not is_open:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self._key)
            if scheme.lower() != "bearer" or not matches:
                raise HTTPException(401, "Send the API key as 'Authorization: Bearer KEY'")
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        place = _Place(self._queue, receive)
        try:
            place.reserve(int(headers.get("content-length", 0)))
            await self._app(scope, place.receive, send)
        finally:
            place.leave()

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # Only a matched path: any other is the client's text, and would grow the metrics.
        route = scope["path"] if "endpoint" in scope else "other"
        self._metrics.requests.labels(route, status).inc()
        self._metrics.seconds.labels(route).observe(seconds)
        logger.info("POST {} {} in {:.3f} s", route, status, seconds)
