"""A transcript as the reply that InferenceClient reads, and the parameter that shapes it."""

from typing import Any, Literal

from shared import values
from shared.errors import RequestError
from shared.options import Parameters
from shared.speech.engine import SpeechOptions
from shared.speech.formats import labels
from shared.speech.segments import Transcript

Timestamps = Literal["segment", "word"] | None


def read_timestamps(parameters: Parameters) -> Timestamps:
    value = parameters.raw("return_timestamps", {"enum": [True, False, "word"], "default": False})
    if isinstance(value, str) and value[:100].strip().lower() == "word":
        return "word"
    try:
        return "segment" if value is not None and values.to_flag("", value) else None
    except RequestError:
        raise values.refusal("return_timestamps", 'true, false or "word"', value) from None


def render_reply(
    transcript: Transcript, timestamps: Timestamps, options: SpeechOptions
) -> dict[str, Any]:
    """Speakers and languages are labels of chunks, so asking for either gives chunks."""
    reply: dict[str, Any] = {"text": transcript.text}
    if timestamps or options.names_speakers or options.multilingual:
        reply["chunks"] = [
            {"text": part.text, "timestamp": [part.start, part.end], **labels(segment, options)}
            for segment in transcript.segments
            for part in (segment.words if timestamps == "word" else (segment,))
        ]
    if transcript.truncated:
        reply["truncated"] = True
    return reply
