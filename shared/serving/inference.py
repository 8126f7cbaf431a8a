"""POST /, as the default container takes it."""

from typing import IO, Any

from fastapi import FastAPI, Request, Response

from shared import values
from shared.errors import RequestError
from shared.options import Parameters, describe, one_or_more
from shared.serving.calls import Call
from shared.serving.keepalive import JSON, PADDINGS, Padding
from shared.serving.protocols import (
    Handler,
    SupportsCompletion,
    SupportsLazyReply,
    SupportsParameters,
    SupportsTranscription,
    describe_options,
)
from shared.serving.schemas import FILE, TEXT, request_body
from shared.serving.tgi_stream import start_stream


def _read(call: Call, body: IO[bytes], content_type: str, takes_audio: bool) -> dict[str, Any]:
    if content_type.startswith("multipart/"):
        hint = ", or use /v1/audio/transcriptions" if takes_audio else ""
        raise RequestError(f"This route takes no form. Send the input as the body{hint}")
    if not takes_audio:
        return call.read_json(body)
    # curl sends JSON as a form unless told otherwise, and no audio format opens with a brace.
    if "json" in content_type or body.read(64).lstrip().startswith(b"{"):
        from shared.serving.audio_reader import AudioReader  # only speech repos can import it

        return call.read_json(body, AudioReader)
    body.seek(0)
    return {"inputs": body.read()}


def _speech_padding(data: dict[str, Any]) -> Padding:
    from shared.audio.inputs import is_clip_list

    kind = str(Parameters(data).raw("response_format")).strip().lower()
    return JSON if is_clip_list(data.get("inputs")) else PADDINGS.get(kind, JSON)


def _schema(handler: Handler, fields: dict[str, Any], takes_audio: bool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": fields}
    properties = {"inputs": one_or_more(TEXT), "parameters": parameters}
    if isinstance(handler, SupportsCompletion):
        properties["stream"] = {"type": "boolean", "default": False}
    body = request_body("application/json", properties)
    if takes_audio:
        body["requestBody"]["content"]["application/octet-stream"] = {"schema": FILE}
    return body


def lazy_or_plain(handler: Handler) -> Handler:
    """An inherited `lazy_reply` is not used, since the subclass may have changed `__call__`."""
    if isinstance(handler, SupportsLazyReply) and "lazy_reply" in vars(type(handler)):
        return handler.lazy_reply
    return handler


def add_inference_routes(app: FastAPI, handler: Handler) -> None:
    handle, takes_audio = lazy_or_plain(handler), isinstance(handler, SupportsTranscription)
    completer = handler if isinstance(handler, SupportsCompletion) else None
    if isinstance(handler, SupportsParameters):
        fields = describe(handler.read_parameters)
    else:
        fields = describe_options(handler)
    has_formats = takes_audio and "response_format" in fields

    async def predict(request: Request) -> Response:
        """The handler's own request and reply. The query string may carry parameters."""
        call, content_type = Call(request), request.headers.get("content-type", "").lower()

        def answer(body: IO[bytes]) -> Response:
            data = _read(call, body, content_type, takes_audio)
            if not data.get("parameters"):
                data["parameters"] = dict(request.query_params)
            if completer is not None and values.to_flag("stream", data.get("stream") or 0):
                return call.stream(start_stream(completer, data))
            # A handler checks and works in one call, and its checks come first.
            call.accept(_speech_padding(data) if has_formats else JSON)
            return call.reply(handle(data))

        return await call.run(answer)

    app.post("/", openapi_extra=_schema(handler, fields, takes_audio))(predict)
    app.post("/predict", include_in_schema=False)(predict)
