"""POST /, as the default container takes it."""

from typing import IO, Any

from fastapi import FastAPI, Request, Response
from starlette.responses import PlainTextResponse

from shared import values
from shared.errors import RequestError
from shared.lazy import laziest_call
from shared.options import describe, one_or_more
from shared.serving.calls import Call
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
        from shared.serving.sample_arrays import SampleReader  # only speech repos can import it

        return call.read_json(body, SampleReader)
    body.seek(0)
    return {"inputs": body.read()}


def _schema(handler: Any, takes_audio: bool) -> dict[str, Any]:
    """`read_parameters` is for a handler whose call reads more than its `read_options` does."""
    read = getattr(handler, "read_parameters", getattr(handler, "read_options", None))
    parameters = {"type": "object", "properties": describe(read)}
    properties = {"inputs": one_or_more(TEXT), "parameters": parameters}
    if hasattr(handler, "complete"):
        properties["stream"] = {"type": "boolean", "default": False}
    body = request_body("application/json", properties)
    if takes_audio:
        body["requestBody"]["content"]["application/octet-stream"] = {"schema": FILE}
    return body


def add_inference_routes(app: FastAPI, handler: Any, takes_audio: bool) -> None:
    handle = laziest_call(handler)

    async def predict(request: Request) -> Response:
        """The handler's own request and reply. The query string may carry parameters."""
        call, content_type = Call(request), request.headers.get("content-type", "").lower()

        def answer(body: IO[bytes]) -> Response:
            data = _read(call, body, content_type, takes_audio)
            if not data.get("parameters"):
                data["parameters"] = dict(request.query_params)
            if hasattr(handler, "complete") and values.to_flag("stream", data.get("stream") or 0):
                return call.stream(start_stream(handler, data))
            reply = handle(data)
            return PlainTextResponse(reply) if isinstance(reply, str) else call.json_reply(reply)

        return await call.run(answer)

    app.post("/", openapi_extra=_schema(handler, takes_audio))(predict)
    app.post("/predict", include_in_schema=False)(predict)
