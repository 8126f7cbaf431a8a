"""Run a handler's blocking work on threads, and drop it when the client leaves."""

import asyncio
import contextvars
import functools
import itertools
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, BinaryIO, TypeVar, cast

from fastapi import FastAPI
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from shared.cancellation import Cancellation
from shared.options import Schema
from shared.serving.failures import ErrorReply
from shared.serving.json_reader import JsonReader, read_json_body
from shared.serving.json_writer import EVENT, chunks, json_pieces
from shared.serving.schemas import request_body
from shared.settings import MEBIBYTE

Result = TypeVar("Result")

_BODY_IN_MEMORY = 8 * MEBIBYTE  # a larger one waits in a temporary file
_EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def on_thread(threads: ThreadPoolExecutor, function: Callable[[], Result]) -> Result:
    def guarded() -> tuple[Any, Exception | None]:
        # Left to asyncio, a cancelled future's error would read as this task being cancelled.
        try:
            return function(), None
        except Exception as error:
            return None, error

    loop = asyncio.get_running_loop()
    result, error = await loop.run_in_executor(threads, contextvars.copy_context().run, guarded)
    try:
        if error is not None:
            raise error
    finally:
        del error  # its traceback holds this frame, and that cycle would keep the body in memory
    return result


class Call:
    """One request's work. The event loop only moves bytes; parsing and encoding run on threads."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._threads: ThreadPoolExecutor = request.app.state.threads
        self._cancellation = Cancellation()

    async def run(self, answer: Callable[[IO[bytes]], Response]) -> Response:
        """Receive the body, and give it to `answer` as a file."""
        with tempfile.SpooledTemporaryFile(_BODY_IN_MEMORY) as body:
            upload = UploadFile(cast(BinaryIO, body))  # it writes to the disk off the event loop
            async for chunk in self.request.stream():
                await upload.write(chunk)
            await upload.seek(0)
            # With the body read, the only message left to receive is that the client has gone.
            gone = asyncio.ensure_future(self.request.receive())
            gone.add_done_callback(self._drop_work)
            try:
                return await self._on_thread(functools.partial(answer, body))
            finally:
                gone.cancel()

    def read_json(self, body: IO[bytes], reader: type[JsonReader] = JsonReader) -> dict[str, Any]:
        return read_json_body(body, self.request.app.state.settings.json_limits, reader)

    def _drop_work(self, gone: asyncio.Future[Any]) -> None:
        if not gone.cancelled():
            self._cancellation.cancel()

    async def _on_thread(self, function: Callable[[], Result]) -> Result:
        return await on_thread(self._threads, lambda: self._cancellation.run(function))

    def reply(
        self, reply: Any, text_type: str | None = None, headers: Mapping[str, str] | None = None
    ) -> Response:
        """A string goes as text, and anything else as JSON. Long JSON is written as it is made."""
        if isinstance(reply, str):
            return PlainTextResponse(reply, headers=headers, media_type=text_type)
        rest = chunks(json_pieces(reply))
        first = list(itertools.islice(rest, 2))
        if len(first) == 1:
            return Response(first[0], headers=headers, media_type="application/json")
        return self._streamed(itertools.chain(first, rest), "application/json", headers)

    def stream(self, events: Iterator[dict[str, Any]]) -> Response:
        """Server-sent events, as OpenAI's clients read them."""
        return self._streamed(_event_chunks(events), "text/event-stream", _EVENT_HEADERS)

    def _streamed(
        self, content: Iterator[bytes], media_type: str, headers: Mapping[str, str] | None
    ) -> Response:
        async def from_threads() -> AsyncIterator[bytes]:
            while chunk := await self._on_thread(functools.partial(next, content, b"")):
                yield chunk

        response = _CancellingResponse(from_threads(), media_type=media_type, headers=headers)
        response.cancellation = self._cancellation
        return response


JsonAnswer = Callable[[Call, dict[str, Any]], Response]


def json_route(
    app: FastAPI, path: str, fields: dict[str, Schema], *, documented: bool = True
) -> Callable[[JsonAnswer], None]:
    """Serve POST `path` with a function of the parsed body. It runs on a thread, and may block."""

    def register(answer: JsonAnswer) -> None:
        schema = request_body("application/json", fields)

        @app.post(
            path,
            name=answer.__name__,
            description=answer.__doc__,
            openapi_extra=schema,
            include_in_schema=documented,
        )
        async def route(request: Request) -> Response:
            call = Call(request)
            return await call.run(lambda body: answer(call, call.read_json(body)))

    return register


def _event_chunks(events: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    def encoded(event: dict[str, Any]) -> Iterator[bytes]:
        return chunks(["data: "], json_pieces(event, EVENT), ["\n\n"])

    try:
        for event in events:
            yield from encoded(event)
    except Exception as error:
        yield from encoded(ErrorReply.of(error).body(openai=True))
    yield b"data: [DONE]\n\n"


class _CancellingResponse(StreamingResponse):
    cancellation: Cancellation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.cancellation.cancel()
