"""POST /, as the default container takes it."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.responses import JSONResponse, PlainTextResponse

from shared.errors import RequestError
from shared.serving.calls import Call, parse_json
from shared.serving.schemas import inference_schema


def _read(body: bytes, content_type: str, takes_audio: bool) -> dict[str, Any]:
    if content_type.startswith("multipart/"):
        hint = ", or use /v1/audio/transcriptions" if takes_audio else ""
        raise RequestError(f"This route takes no form. Send the input as the body{hint}")
    # curl sends JSON as a form unless told otherwise, and no audio format opens with a brace.
    if not takes_audio or "json" in content_type or body[:64].lstrip().startswith(b"{"):
        return parse_json(body)
    return {"inputs": body}


def add_inference_routes(app: FastAPI, handler: Callable[[Any], Any], takes_audio: bool) -> None:
    async def predict(request: Request) -> Response:
        """The handler's own request and reply. The query string may carry parameters."""
        body = await request.body()

        def answer() -> Response:
            data = _read(body, request.headers.get("content-type", "").lower(), takes_audio)
            if not data.get("parameters"):
                data["parameters"] = dict(request.query_params)
            reply = handler(data)
            return PlainTextResponse(reply) if isinstance(reply, str) else JSONResponse(reply)

        return await Call(request).run(answer)

    app.post("/", openapi_extra=inference_schema(takes_audio))(predict)
    app.post("/predict", include_in_schema=False)(predict)
