"""POST /render: a transcript in another format, with no model."""

from typing import IO

from fastapi import FastAPI, Request, Response

from shared.options import Parameters, describe
from shared.serving.calls import Call
from shared.serving.schemas import request_body
from shared.speech.cues import read_layout
from shared.speech.edited import read_segments
from shared.speech.engine import SpeechOptions
from shared.speech.formats import MEDIA_TYPES, Format, render
from shared.speech.segments import Transcript

_EXAMPLE = [{"start": 0.0, "end": 1.5, "text": "Hello, and welcome."}]


def _read_format(parameters: Parameters) -> Format:
    kind = parameters.choice("response_format", "srt", (*MEDIA_TYPES, "json"))
    return Format(kind, read_layout(parameters))


def add_render_route(app: FastAPI) -> None:
    fields = describe(_read_format)
    segments = {"type": "array", "items": {"type": "object"}, "examples": [_EXAMPLE]}
    schema = request_body("application/json", {"segments": segments} | fields)

    @app.post("/render", openapi_extra=schema)
    async def render_transcript(request: Request) -> Response:
        """Lay out a `verbose_json` reply, which may have been edited, as srt, vtt, text or json."""
        call = Call(request)

        def answer(body: IO[bytes]) -> Response:
            data = call.read_json(body)
            given = dict(request.query_params) | {
                name: data[name] for name in fields if name in data
            }
            format = _read_format(Parameters({"parameters": given}))
            transcript = Transcript(0, None, read_segments(data))
            reply = render(transcript, format, SpeechOptions())
            if isinstance(reply, str):
                return Response(reply, media_type=MEDIA_TYPES[format.kind])
            return call.json_reply(reply)

        return await call.run(answer)
