"""Run a handler's blocking work on threads, and drop it when the client leaves."""

import asyncio
import contextvars
import functools
import json
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from shared.cancellation import Cancellation
from shared.errors import RequestError
from shared.serving.failures import Failure

Result = TypeVar("Result")


class Call:
    """One request's work, from the moment its body has been read."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._threads: ThreadPoolExecutor = request.app.state.threads
        self._cancellation = Cancellation()

    async def run(self, function: Callable[[], Result]) -> Result:
        # With the body read, the only message left to receive is that the client has gone.
        gone = asyncio.ensure_future(self._request.receive())
        gone.add_done_callback(self._drop_work)
        try:
            return await self._on_thread(function)
        finally:
            gone.cancel()

    def _drop_work(self, gone: asyncio.Future[Any]) -> None:
        if not gone.cancelled():
            self._cancellation.cancel()

    async def _on_thread(self, function: Callable[[], Result]) -> Result:
        def guarded() -> tuple[Any, Exception | None]:
            # Left to asyncio, a cancelled future's error would read as this task being cancelled.
            try:
                return self._cancellation.run(function), None
            except Exception as error:
                return None, error

        loop = asyncio.get_running_loop()
        result, error = await loop.run_in_executor(
            self._threads, contextvars.copy_context().run, guarded
        )
        try:
            if error is not None:
                raise error
        finally:
            del error  # or it and this frame would hold each other, and the request's body
        return result

    def stream(self, events: Iterator[dict[str, Any]]) -> StreamingResponse:
        """Server-sent events, as OpenAI's clients read them."""

        async def lines() -> AsyncIterator[str]:
            try:
                while event := await self._on_thread(functools.partial(next, events, None)):
                    yield f"data: {json.dumps(event)}\n\n"
            except Exception as error:
                yield f"data: {json.dumps(Failure.of(error).body(openai=True))}\n\n"
            yield "data: [DONE]\n\n"

        return _EventStream(lines(), self._cancellation)


class _EventStream(StreamingResponse):
    def __init__(self, lines: AsyncIterator[str], cancellation: Cancellation) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(lines, media_type="text/event-stream", headers=headers)
        self._cancellation = cancellation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._cancellation.cancel()


def parse_json(body: bytes) -> dict[str, Any]:
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object")
    return data
