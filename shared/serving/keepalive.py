"""Replies that are never silent for long, since a gateway would drop them.

Such a reply has sent status 200 before its work ends. If the work then fails, the reply is broken
in every way that a client might notice, as any one of them can be lost in a proxy.
"""

import asyncio
import contextlib
import json
import socket
import struct
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from shared.serving.failures import ErrorReply

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_GZIP = 31  # zlib's `wbits` for a gzip header
_NOT_GZIP = b"\xff" * 8  # a deflate block of a type that does not exist


@dataclass(frozen=True)
class Padding:
    """What a format allows before its content, and its readers skip."""

    media_type: str
    filler: bytes
    opening: bytes = b""  # the part of every such file that must come first


JSON = Padding("application/json", b" ")
EVENTS = Padding("text/event-stream", b": keep-alive\n\n")
PADDINGS = {
    "text": Padding("text/plain", b" "),
    "srt": Padding("text/plain", b"\n"),
    "vtt": Padding("text/vtt", b"\n", b"WEBVTT\n\n"),
}


async def fill_until(
    work: asyncio.Future[Any], seconds: float, filler: bytes
) -> AsyncIterator[bytes]:
    """The filler, each time that `seconds` pass before the work is done. With 0, never."""
    while True:
        await asyncio.wait([work], timeout=seconds or None)
        if work.done():
            return
        yield filler


class ReplyBroken(Exception):
    """Ends a connection without ending its reply."""


class OpenReply(StreamingResponse):
    """Sent as it is made. `on_end` is awaited however it ends."""

    def __init__(
        self,
        content: AsyncIterator[bytes],
        padding: Padding,
        on_end: Callable[[], Awaitable[None]] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(content, 200, {**_UNBUFFERED, **(headers or {})}, padding.media_type)
        self._is_text, self._on_end = padding not in (JSON, EVENTS), on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Cut-off text still reads as text, while cut-off gzip is an error. So gzip frames it.
        framed = self._is_text and _accepts_gzip(scope)
        self.body_iterator = _broken_on_failure(self.body_iterator, scope["path"])
        if framed:
            self.headers["Content-Encoding"] = "gzip"
            self.body_iterator = _in_gzip(self.body_iterator)
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._on_end:
                await self._on_end()


def _accepts_gzip(scope: Scope) -> bool:
    return "gzip" in Headers(scope=scope).get("accept-encoding", "").replace(",", " ").split()


async def _broken_on_failure(content: Any, path: str) -> AsyncIterator[bytes]:
    try:
        async for chunk in content:
            yield chunk
        return
    except Exception as error:
        failure = ErrorReply.of(error).noted()
    # Not JSON, or a client would take it for the result.
    yield f"\nERROR {failure.status} {json.dumps(failure.body_for(path))}\n".encode()
    raise ReplyBroken


async def _in_gzip(content: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    frames = zlib.compressobj(zlib.Z_NO_COMPRESSION, wbits=_GZIP)  # this is the event loop
    try:
        async for chunk in content:
            yield frames.compress(chunk) + frames.flush(zlib.Z_SYNC_FLUSH)
    except ReplyBroken:
        yield _NOT_GZIP
        raise
    yield frames.flush()


class ResettingHttp(H11Protocol):
    """Resets an HTTP/1.0 connection that closes before its reply ends, even if the process dies.

    nginx speaks HTTP/1.0 to its servers by default, and there a plain close means "that was all".
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        app = self.app

        def reset_on_close(on: bool) -> None:
            with contextlib.suppress(OSError, AttributeError):  # the client has gone
                linger = struct.pack("ii", on, 0)
                connection = transport.get_extra_info("socket")
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_guarded(message: Message) -> None:
                if message["type"] == "http.response.start":
                    reset_on_close(True)
                await send(message)
                # The transport closes its socket on the loop's next turn, so this is in time.
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    reset_on_close(False)

            await app(scope, receive, send_guarded if scope["http_version"] == "1.0" else send)

        self.app = guarded
