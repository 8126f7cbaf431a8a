"""A transcript as the reply that InferenceClient reads, and the parameter that shapes it."""

from typing import Any, Literal

from shared import values
from shared.errors import RequestError
from shared.options import Parameters
from shared.speech.pipeline import Transcript

Timestamps = Literal["segment", "word"] | None


def read_timestamps(parameters: Parameters) -> Timestamps:
    value = parameters.raw("return_timestamps", {"enum": [True, False, "word"], "default": False})
    if isinstance(value, str) and value[:100].strip().lower() == "word":
        return "word"
    try:
        return "segment" if value is not None and values.to_flag("", value) else None
    except RequestError:
        raise values.refusal("return_timestamps", 'true, false or "word"', value) from None


def render_reply(transcript: Transcript, timestamps: Timestamps) -> dict[str, Any]:
    reply: dict[str, Any] = {"text": transcript.text}
    if timestamps:
        words = [word for segment in transcript.segments for word in segment.words]
        parts = words if timestamps == "word" else transcript.segments
        reply["chunks"] = [{"text": one.text, "timestamp": [one.start, one.end]} for one in parts]
    if transcript.truncated:
        reply["truncated"] = True
    return reply
