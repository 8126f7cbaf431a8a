"""A transcript in each of OpenAI's response formats."""

import math
from typing import Any

from shared import values
from shared.errors import RequestError
from shared.options import Parameters
from shared.speech.engine import SpeechOptions
from shared.speech.pipeline import Transcript
from shared.speech.segments import Segment
from shared.speech.subtitles import build_cues, to_srt, to_vtt

FORMATS = ("json", "text", "verbose_json", "srt", "vtt")

_GRANULARITIES = ("segment", "word")
_UNDETERMINED = "und"  # ISO 639's code for it
_SEEK_UNITS_A_SECOND = 100


def read_format(parameters: Parameters) -> tuple[str, bool]:
    """The response format, and whether it needs word times."""
    kind = parameters.choice("response_format", "json", FORMATS)
    name = "timestamp_granularities"
    given = parameters.raw(name, {"type": "array", "items": {"enum": list(_GRANULARITIES)}}) or []
    listed = given if isinstance(given, list) else [given]
    words = "word" in {values.to_choice(name, one, _GRANULARITIES) for one in listed}
    if words and kind not in ("verbose_json", "srt", "vtt"):
        raise RequestError(f"{name} needs response_format verbose_json, srt or vtt", parameter=name)
    return kind, words


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    return {
        "id": number,
        "seek": round(segment.chunk_start * _SEEK_UNITS_A_SECOND),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": list(segment.tokens),
        "temperature": segment.temperature,
        "avg_logprob": segment.mean_log_probability,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_probability,
    }


def render(transcript: Transcript, kind: str, options: SpeechOptions) -> Any:
    """A string for text, srt and vtt, and an object for the others."""
    if kind == "text":
        return transcript.text
    if kind in ("srt", "vtt"):
        return (to_srt if kind == "srt" else to_vtt)(build_cues(transcript.segments))
    reply: dict[str, Any] = {"text": transcript.text}
    if transcript.truncated:
        reply["truncated"] = True
    if kind == "json":
        return reply
    reply |= {
        "task": "translate" if options.translate else "transcribe",
        "language": transcript.language or _UNDETERMINED,
        "duration": round(transcript.seconds, 3),
        "segments": [_segment(*pair) for pair in enumerate(transcript.segments)],
        "usage": {"type": "duration", "seconds": math.ceil(transcript.seconds)},
    }
    if options.word_times:
        words = (word for segment in transcript.segments for word in segment.words)
        reply["words"] = [{"word": w.text.strip(), "start": w.start, "end": w.end} for w in words]
    return reply
