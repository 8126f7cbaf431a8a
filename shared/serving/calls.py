"""Run a handler's work on threads, keep its reply alive, and drop it when the client leaves."""

import asyncio
import contextvars
import functools
import itertools
import json
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, BinaryIO, TypeVar, cast

from fastapi import FastAPI
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from shared.cancellation import Cancellation
from shared.options import Schema
from shared.serving.failures import ErrorReply
from shared.serving.json_reader import JsonReader, read_json_body
from shared.serving.json_writer import EVENT, Unfinished, chunks, json_pieces
from shared.serving.keepalive import EVENTS, JSON, OpenReply, Padding, fill_until
from shared.serving.schemas import request_body
from shared.settings import MEBIBYTE

Result = TypeVar("Result")

_BODY_IN_MEMORY = 8 * MEBIBYTE  # a larger one waits in a temporary file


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
        self._longest_silence: float = request.app.state.settings.keepalive_seconds
        self._accepted: Future[Padding] = Future()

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
            work = asyncio.ensure_future(self._on_thread(functools.partial(answer, body)))
            try:
                await asyncio.wait([work], timeout=self._longest_silence or None)
                if not work.done():
                    accepted: asyncio.Future[Any] = asyncio.wrap_future(self._accepted)
                    await asyncio.wait([work, accepted], return_when=asyncio.FIRST_COMPLETED)
                return work.result() if work.done() else self._start_early(work)
            finally:
                gone.cancel()
                del work  # as in `on_thread`

    def accept(self, padding: Padding = JSON) -> None:
        """Say that the body is read and has passed its checks, so that status 200 may go early."""
        self._accepted.set_result(padding)

    def _start_early(self, work: asyncio.Future[Response]) -> Response:
        padding, held = self._accepted.result(), [work]

        async def content() -> AsyncIterator[bytes]:
            yield padding.opening or padding.filler
            async for filler in fill_until(held[0], self._longest_silence, padding.filler):
                yield filler
            response = held.pop().result()
            if isinstance(response, StreamingResponse):
                async for chunk in response.body_iterator:
                    yield cast(bytes, chunk)
            elif isinstance(response, PlainTextResponse) and padding is JSON:
                yield json.dumps(bytes(response.body).decode()).encode()
            else:
                yield bytes(response.body).removeprefix(padding.opening)

        async def end() -> None:
            self._cancellation.cancel()
            if held:  # the client has left. Its place in the queue is free once its thread is
                ErrorReply.of(ClientDisconnect()).noted()
                await asyncio.gather(held.pop(), return_exceptions=True)

        return OpenReply(content(), padding, end)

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
        return self._streamed(itertools.chain(first, rest), JSON, headers)

    def stream(self, events: Iterator[dict[str, Any]]) -> Response:
        """Server-sent events, as OpenAI's clients read them."""
        return self._streamed(_event_chunks(events), EVENTS)

    def _streamed(
        self, content: Iterator[bytes], padding: Padding, headers: Mapping[str, str] | None = None
    ) -> Response:
        take = functools.partial(next, content, b"")

        async def from_threads() -> AsyncIterator[bytes]:
            chunk = b""
            while True:
                seconds = 0 if isinstance(chunk, Unfinished) else self._longest_silence
                step = asyncio.ensure_future(self._on_thread(take))
                try:
                    async for filler in fill_until(step, seconds, padding.filler):
                        yield filler
                    if not (chunk := step.result()):
                        return
                finally:
                    step.cancel()
                    del step
                yield chunk

        async def end() -> None:
            self._cancellation.cancel()

        return OpenReply(from_threads(), padding, end, headers)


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
        for chunk in chunks(["data: "], json_pieces(event, EVENT), ["\n\n"]):
            yield chunk if chunk.endswith(b"\n\n") else Unfinished(chunk)

    try:
        for event in events:
            yield from encoded(event)
    except Exception as error:
        yield from encoded(ErrorReply.of(error).noted().body(openai=True))
    yield b"data: [DONE]\n\n"
