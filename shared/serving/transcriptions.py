"""OpenAI's transcription and translation routes."""

import asyncio
import re
from collections.abc import Container
from dataclasses import replace
from typing import IO, Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import UploadFile
from starlette.types import Message, Scope

from shared.errors import RequestError
from shared.options import Parameters, describe
from shared.serving.calls import Call
from shared.serving.keepalive import JSON, PADDINGS
from shared.serving.protocols import SupportsTranscription
from shared.serving.rendering import add_render_route
from shared.serving.schemas import ANY_MODEL, FILE, request_body
from shared.speech.engine import SpeechOptions
from shared.speech.formats import MEDIA_TYPES, Format, read_format, render, stream_events

_STREAMED = ("json", "text", "verbose_json", "diarized_json")
_FIELD = re.compile(r"(\w+)\[(\w*)\]")  # a list's item, or an object's member
_NO_FILE = "Send the audio as the multipart field 'file'"
_MAX_FIELDS = 500
_MAX_FIELD_BYTES = 8 * 1024 * 1024  # a known speaker's sample is a field
_READ_BYTES = 256 * 1024


async def _read_form(scope: Scope, body: IO[bytes]) -> tuple[bytes, list[tuple[str, Any]]]:
    """Run this on a thread's own event loop: a slow body would hold up the server's loop."""

    async def receive() -> Message:
        chunk = body.read(_READ_BYTES)
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    request = Request(scope, receive)
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise RequestError(_NO_FILE, parameter="file")
    limits = {"max_files": 1, "max_fields": _MAX_FIELDS, "max_part_size": _MAX_FIELD_BYTES}
    async with request.form(**limits) as form:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise RequestError(_NO_FILE, parameter="file")
        # A form sends a field that was left blank as "", which counts as absent.
        given = [
            item for item in form.multi_items() if item[0] not in ("file", "model") and item[1]
        ]
        return await file.read(), given


def _gather(given: list[tuple[str, Any]], lists: Container[str]) -> dict[str, Any]:
    """OpenAI's clients send a list as `name[]` many times, and an object as `name[member]`."""
    fields: dict[str, Any] = {}
    for field, value in given:
        name, member = match.groups() if (match := _FIELD.fullmatch(field)) else (field, None)
        held = fields.get(name)
        if member and not member.isdigit():
            fields[name] = (held if isinstance(held, dict) else {}) | {member: value}
        elif member is not None or name in lists:
            fields[name] = [*(held if isinstance(held, list) else []), value]
        else:
            fields[name] = value
    return fields


def _read_fields(
    handler: SupportsTranscription, parameters: Parameters
) -> tuple[bool, Format, SpeechOptions]:
    """Whether to stream, the response format, and the options."""
    stream, abilities = parameters.flag("stream", False), handler.pipeline.engine.abilities
    return stream, *read_format(parameters, handler.read_options(parameters), abilities)


async def _respond(
    request: Request, handler: SupportsTranscription, lists: Container[str], translate: bool
) -> Response:
    call = Call(request)

    def answer(body: IO[bytes]) -> Response:
        audio, fields = asyncio.run(_read_form(request.scope, body))
        parameters = Parameters({"parameters": _gather(fields, lists)})
        stream, format, options = _read_fields(handler, parameters)
        parameters.finish(strict=request.app.state.strict_parameters)
        if stream and format.kind not in _STREAMED:
            message = "A stream needs response_format json, text, verbose_json or diarized_json"
            raise RequestError(message, parameter="stream")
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
        (transcript,) = transcription.transcripts
        if stream:
            items = transcription.with_progress()
            return call.stream(stream_events(items, transcript, format, options))
        call.accept(PADDINGS.get(format.kind, JSON))
        transcription.result()
        reply = render(transcript, format, options)
        headers = {"x-truncated": "true"} if transcript.truncated else {}
        return call.reply(reply, MEDIA_TYPES.get(format.kind), headers)

    return await call.run(answer)


def add_transcription_routes(app: FastAPI, handler: SupportsTranscription) -> None:
    add_render_route(app)
    fields = describe(lambda parameters: _read_fields(handler, parameters))
    lists = {name for name, field in fields.items() if field.get("type") == "array"}
    fields = {f"{name}[]" if name in lists else name: field for name, field in fields.items()}
    schema = request_body("multipart/form-data", {"file": FILE, "model": ANY_MODEL} | fields)

    @app.post("/api/v1/audio/transcriptions", include_in_schema=False)
    @app.post("/v1/audio/transcriptions", openapi_extra=schema)
    async def transcribe(request: Request) -> Response:
        """Speech to text in its own language. Also served under /api/v1."""
        return await _respond(request, handler, lists, translate=False)

    @app.post("/v1/audio/translations", openapi_extra=schema)
    async def translate(request: Request) -> Response:
        """Speech to English text."""
        return await _respond(request, handler, lists, translate=True)
