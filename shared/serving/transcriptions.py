"""OpenAI's transcription and translation routes."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any, Protocol

from fastapi import FastAPI, Request, Response
from starlette.datastructures import UploadFile
from starlette.types import Message, Scope

from shared.errors import RequestError
from shared.options import Parameters, describe
from shared.serving.calls import Call
from shared.serving.schemas import ANY_MODEL, FILE, request_body
from shared.speech.engine import SpeechOptions
from shared.speech.formats import read_format, render
from shared.speech.pipeline import SpeechPipeline, Transcription

_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_GRANULARITIES = "timestamp_granularities"
_NO_FILE = "Send the audio as the multipart field 'file'"
_MOST_FIELDS = 100
_READ_BYTES = 256 * 1024


class Transcriber(Protocol):
    pipeline: SpeechPipeline

    def read_options(self, parameters: Parameters) -> SpeechOptions: ...


async def _read_form(scope: Scope, body: IO[bytes]) -> tuple[bytes, dict[str, Any]]:
    """Run this on an event loop of its own: some bodies are parsed a byte at a time."""

    async def receive() -> Message:
        chunk = body.read(_READ_BYTES)
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    request = Request(scope, receive)
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise RequestError(_NO_FILE, parameter="file")
    async with request.form(max_files=1, max_fields=_MOST_FIELDS) as form:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise RequestError(_NO_FILE, parameter="file")
        fields: dict[str, Any] = {}
        for name, value in form.multi_items():
            if name.removesuffix("[]") == _GRANULARITIES:
                fields.setdefault(_GRANULARITIES, []).append(value)
            elif name not in ("file", "model") and value:  # a form sends a blank as ""
                fields[name] = value
        return await file.read(), fields


def _events(transcription: Transcription) -> Iterator[dict[str, Any]]:
    (transcript,) = transcription.transcripts
    sent = 0
    for segment in transcription:
        text = transcript.text
        times = {"start": segment.start, "end": segment.end}
        yield {"type": "transcript.text.delta", "delta": text[sent:], **times}
        sent = len(text)
    yield {"type": "transcript.text.done", **render(transcript, "json", SpeechOptions())}


def _read_fields(handler: Transcriber, parameters: Parameters) -> tuple[bool, str, SpeechOptions]:
    """Whether to stream, the response format, and the options."""
    stream = parameters.flag("stream", False)
    kind, word_times = read_format(parameters)
    return stream, kind, replace(handler.read_options(parameters), word_times=word_times)


async def _respond(request: Request, handler: Transcriber, translate: bool) -> Response:
    call = Call(request)

    def answer(body: IO[bytes]) -> Response:
        audio, fields = asyncio.run(_read_form(request.scope, body))
        parameters = Parameters({"parameters": fields})
        stream, kind, options = _read_fields(handler, parameters)
        parameters.finish(strict=request.app.state.strict_parameters)
        if stream and kind not in ("json", "text"):
            raise RequestError("A stream needs response_format json or text", parameter="stream")
        # Always with timestamps, so that every format shows one and the same decoding.
        options = replace(
            options,
            translate=translate or options.translate,
            segment_times=handler.pipeline.engine.abilities.segment_times,
        )
        try:
            transcription = handler.pipeline.start(audio, options)
        except RequestError as error:
            error.parameter = "file" if error.parameter == "inputs" else error.parameter
            raise
        if stream:
            return call.stream(_events(transcription))
        (transcript,) = transcription.result()
        reply = render(transcript, kind, options)
        headers = {"x-truncated": "true"} if transcript.truncated else {}
        if isinstance(reply, str):
            return Response(reply, headers=headers, media_type=_MEDIA_TYPES[kind])
        return call.json_reply(reply, headers)

    return await call.run(answer)


def add_transcription_routes(app: FastAPI, handler: Transcriber) -> None:
    fields = describe(lambda parameters: _read_fields(handler, parameters))
    fields[f"{_GRANULARITIES}[]"] = fields.pop(_GRANULARITIES)
    schema = request_body("multipart/form-data", {"file": FILE, "model": ANY_MODEL} | fields)

    @app.post("/api/v1/audio/transcriptions", include_in_schema=False)
    @app.post("/v1/audio/transcriptions", openapi_extra=schema)
    async def transcribe(request: Request) -> Response:
        """Speech to text in its own language. Also served under /api/v1."""
        return await _respond(request, handler, translate=False)

    @app.post("/v1/audio/translations", openapi_extra=schema)
    async def translate(request: Request) -> Response:
        """Speech to English text."""
        return await _respond(request, handler, translate=True)
