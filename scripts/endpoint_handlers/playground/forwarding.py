"""Pass requests and WebSockets on to one endpoint, with its token."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import httpx2 as httpx
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import EXTERNAL_CLOSE_CODES, CloseCode

from endpoint_handlers.client.remote import error_message, safe_message
from endpoint_handlers.playground.guard import ISOLATION, is_own

# All others stay behind: cookies of other programs on loopback, and the endpoint's CORS headers.
_SENT = (
    *("accept", "accept-encoding", "content-length", "content-type", "if-none-match", "range"),
    *("x-api-key", "x-request-id"),
)
_RETURNED = (
    *(b"cache-control", b"content-encoding", b"content-length", b"content-range", b"content-type"),
    *(b"content-security-policy", b"etag", b"retry-after", b"x-request-id", b"x-truncated"),
)
_TIMEOUT = httpx.Timeout(None, connect=30)


class _NoRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # the token must not follow one


def _refusal(status: int, message: str) -> Response:
    response = JSONResponse({"error": message}, status)
    response.raw_headers += ISOLATION
    return response


async def _until_either_ends(*work: Coroutine[Any, Any, Any]) -> None:
    tasks = [asyncio.create_task(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()


class Forwarder:
    """An ASGI app. `root` is the endpoint's address, with no slash at its end."""

    def __init__(self, root: httpx.URL, token: str | None, wait: int) -> None:
        self._root, self._token, self._wait = root, token, wait
        self._client = httpx.AsyncClient(timeout=_TIMEOUT)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if not is_own(Headers(scope=scope)):
            message = "Only the playground's own page may call this address. Paste it into a tab."
            await _refusal(403, message)(scope, receive, send)
        elif not scope["raw_path"].startswith(b"/") or ".." in path.split("/"):
            await _refusal(400, "The path leaves the endpoint")(scope, receive, send)
        elif scope["type"] == "websocket":
            with contextlib.suppress(WebSocketDisconnect):
                await self._socket(WebSocket(scope, receive, send))
        elif path == "/" and scope["method"] == "GET":
            await Response(None, 307, {"Location": "/playground"})(scope, receive, send)
        else:
            with contextlib.suppress(ClientDisconnect):
                await self._request(Request(scope, receive), send)

    def _address(self, scope: Scope) -> httpx.URL:
        path = self._root.raw_path.partition(b"?")[0].rstrip(b"/") + scope["raw_path"]
        query = b"&".join(filter(None, (self._root.query, scope["query_string"])))
        return self._root.copy_with(raw_path=path + (query and b"?" + query))

    def _headers(self, given: Headers) -> dict[str, str]:
        headers = {name: given[name] for name in _SENT if name in given}
        # The platform wants Authorization for itself, so the page's API key moves aside.
        if key := given.get("authorization", "").partition(" ")[2].strip():
            headers["x-api-key"] = key
        if self._token:
            headers["authorization"] = f"Bearer {self._token}"
        # The platform then holds a request while a sleeping endpoint wakes.
        return headers | {"x-scale-up-timeout": str(self._wait)}

    async def _request(self, request: Request, send: Send) -> None:
        uploaded = asyncio.Event()

        async def body() -> AsyncIterator[bytes]:
            async for chunk in request.stream():
                yield chunk
            uploaded.set()

        async def page_leaves() -> None:
            """Closing the connection then makes the endpoint drop the work."""
            await uploaded.wait()
            await request.receive()

        headers = {"accept-encoding": "identity"} | self._headers(request.headers)
        outgoing = httpx.Request(
            request.method,
            self._address(request.scope),
            headers=httpx.Headers(headers, "latin-1"),
            content=body() if request.method == "POST" else None,
        )
        await _until_either_ends(self._relay(outgoing, request, send), page_leaves())

    async def _relay(self, outgoing: httpx.Request, request: Request, send: Send) -> None:
        try:
            reply = await self._client.send(outgoing, stream=True)
        except httpx.RequestError as error:
            refusal = _refusal(502, f"The endpoint cannot be reached: {type(error).__name__}")
            return await refusal(request.scope, request.receive, send)
        headers = [pair for pair in reply.headers.raw if pair[0].lower() in _RETURNED] + ISOLATION
        # A reply that breaks off is left without its end, so the page sees it break too.
        with contextlib.suppress(httpx.RequestError):
            async with contextlib.aclosing(reply):
                start = {"status": reply.status_code, "headers": headers}
                await send({"type": "http.response.start", **start})
                async for chunk in reply.aiter_raw():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

    async def _socket(self, page: WebSocket) -> None:
        address = self._address(page.scope)
        try:
            endpoint = await _NoRedirects(
                str(address.copy_with(scheme=address.scheme.replace("http", "ws"))),
                additional_headers=self._headers(page.headers),
                subprotocols=page.scope.get("subprotocols") or None,
                open_timeout=self._wait + 30,
                max_size=None,
            )
        except InvalidStatus as refusal:
            response = refusal.response
            said = safe_message(error_message(response.body, response.reason_phrase), self._token)
            return await page.send_denial_response(_refusal(response.status_code, said))
        except (OSError, WebSocketException):
            return await page.send_denial_response(_refusal(502, "The endpoint cannot be reached"))
        async with endpoint:
            await page.accept(endpoint.subprotocol)
            await _until_either_ends(_upwards(page, endpoint), _downwards(endpoint, page))


async def _upwards(page: WebSocket, endpoint: ClientConnection) -> None:
    while (message := await page.receive())["type"] == "websocket.receive":
        # After a close, the endpoint's last events may still be on their way down.
        with contextlib.suppress(ConnectionClosed):
            await endpoint.send(message.get("text") or message.get("bytes") or "")


async def _downwards(endpoint: ClientConnection, page: WebSocket) -> None:
    with contextlib.suppress(ConnectionClosed):
        async for message in endpoint:
            await (
                page.send_text(message) if isinstance(message, str) else page.send_bytes(message)
            )
    code = endpoint.close_code
    may_be_sent = code is not None and code in EXTERNAL_CLOSE_CODES
    await page.close(code if code and may_be_sent else CloseCode.BAD_GATEWAY, endpoint.close_reason)
