"""POST /render: a transcript in another format, with no model."""

from typing import Any

from fastapi import FastAPI, Response

from shared.options import Parameters, describe
from shared.serving.calls import Call, json_route
from shared.serving.keepalive import JSON, PADDINGS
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

    @json_route(app, "/render", {"segments": segments} | fields)
    def render_transcript(call: Call, data: dict[str, Any]) -> Response:
        """Lay out a `verbose_json` reply, which may have been edited, as srt, vtt, text or json."""
        given = {name: data[name] for name in fields if name in data}
        format = _read_format(Parameters({"parameters": {**call.request.query_params, **given}}))
        transcript = Transcript(0, None, read_segments(data))
        call.accept(PADDINGS.get(format.kind, JSON))
        reply = render(transcript, format, SpeechOptions())
        return call.reply(reply, MEDIA_TYPES.get(format.kind))
