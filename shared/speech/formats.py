"""A transcript in each of OpenAI's response formats."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shared import values
from shared.errors import RequestError
from shared.options import Parameters
from shared.speech.cues import DEFAULT_LAYOUT, CueLayout, build_cues, name_prefix, read_layout
from shared.speech.engine import Abilities, SpeechOptions, TokenScore
from shared.speech.parameters import Options, read_speech_options
from shared.speech.segments import Segment, Transcript
from shared.speech.subtitles import to_srt, to_vtt

FORMATS = ("json", "text", "verbose_json", "srt", "vtt", "diarized_json")
MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
SUBTITLES = {"srt": to_srt, "vtt": to_vtt}

_GRANULARITIES = ("segment", "word")
_UNDETERMINED = "und"  # ISO 639's code for it
_SEEK_UNITS_A_SECOND = 100


@dataclass(frozen=True)
class Format:
    kind: str = "json"
    layout: CueLayout = DEFAULT_LAYOUT


def _read_choices(parameters: Parameters, name: str, choices: Sequence[str]) -> set[str]:
    given = parameters.raw(name, {"type": "array", "items": {"enum": list(choices)}}) or []
    listed = given if isinstance(given, list) else [given]
    return {values.to_choice(name, one, choices) for one in listed}


def read_format(
    parameters: Parameters, options: Options, abilities: Abilities
) -> tuple[Format, Options]:
    """The response format, and a handler's options with the rest of what the request asks."""
    kind = parameters.choice("response_format", "json", FORMATS)
    name = "timestamp_granularities"
    words = "word" in _read_choices(parameters, name, _GRANULARITIES)
    if words and kind not in ("verbose_json", *SUBTITLES):
        raise RequestError(f"{name} needs response_format verbose_json, srt or vtt", parameter=name)
    logprobs = bool(_read_choices(parameters, "include", ("logprobs",)))
    if logprobs and not kind.endswith("json"):
        raise RequestError("include needs a JSON response_format", parameter="include")
    options = read_speech_options(parameters, options, kind == "diarized_json")
    words |= kind in SUBTITLES and abilities.word_times
    layout = read_layout(parameters)
    return Format(kind, layout), replace(options, word_times=words, logprobs=logprobs)


def labels(segment: Segment, options: SpeechOptions) -> dict[str, str]:
    """A segment's speaker and language, where the request asked for them."""
    given = {"speaker": segment.speaker, "language": options.multilingual and segment.language}
    return {name: value for name, value in given.items() if value}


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


def _diarized(number: int, segment: Segment, options: SpeechOptions) -> dict[str, Any]:
    return {
        "type": "transcript.text.segment",
        "id": f"seg_{number}",
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        **labels(segment, options),
    }


def _words(segment: Segment) -> Iterator[dict[str, Any]]:
    for word in segment.words:
        entry: dict[str, Any] = {"word": word.text.strip(), "start": word.start, "end": word.end}
        if (probability := word.probability) is not None:
            entry["probability"] = round(probability, 4)
        yield entry | ({"speaker": segment.speaker} if segment.speaker else {})


def logprobs_field(segments: Iterable[Segment], options: SpeechOptions) -> dict[str, Any]:
    def entry(score: TokenScore) -> dict[str, Any]:
        token = score.piece.decode(errors="replace")
        return {"token": token, "bytes": list(score.piece), "logprob": score.log_probability}

    if not options.logprobs:
        return {}
    return {"logprobs": [entry(score) for segment in segments for score in segment.scores]}


def to_text(segments: Sequence[Segment]) -> str:
    """With speakers, each turn is a line that opens with its speaker's name."""
    turns = itertools.groupby(segments, lambda segment: segment.speaker)
    return "\n".join(
        name_prefix(speaker) + "".join(segment.text for segment in turn).strip()
        for speaker, turn in turns
    )


def render_text(segments: Sequence[Segment], format: Format) -> str:
    if format.kind in SUBTITLES:
        return SUBTITLES[format.kind](build_cues(segments, format.layout))
    return to_text(segments)


def render(transcript: Transcript, format: Format, options: SpeechOptions) -> Any:
    """A string for text, srt and vtt, and an object for the others."""
    segments = transcript.segments
    if options.translate and format.kind in SUBTITLES:  # lines break by the rules of the text
        segments = [replace(segment, language="en") for segment in segments]
    if not format.kind.endswith("json"):
        return render_text(segments, format)
    reply: dict[str, Any] = {"text": transcript.text, **logprobs_field(segments, options)}
    if transcript.truncated:
        reply["truncated"] = True
    if options.multilingual or options.languages:
        codes = dict.fromkeys(segment.language for segment in segments)
        reply["languages"] = [{"code": code} for code in codes if code]
    if format.kind == "json":
        return reply
    numbered = list(enumerate(segments))
    reply["task"] = "translate" if options.translate else "transcribe"
    if format.kind == "diarized_json":
        entries = [_diarized(*pair, options) for pair in numbered]
    else:
        reply["language"] = transcript.language or _UNDETERMINED
        entries = [_segment(*pair) | labels(pair[1], options) for pair in numbered]
    reply |= {
        "duration": round(transcript.seconds, 3),
        "segments": entries,
        "usage": {"type": "duration", "seconds": math.ceil(transcript.seconds)},
    }
    if options.word_times:
        reply["words"] = [word for segment in segments for word in _words(segment)]
    return reply


def stream_events(
    items: Iterable[Segment | float], transcript: Transcript, format: Format, options: SpeechOptions
) -> Iterator[dict[str, Any]]:
    """OpenAI's events. `transcript` grows as `items`, its segments and progress, are read.

    OpenAI does not stream verbose_json, so only that format has events and fields of our own.
    """
    verbose, sent, numbers = format.kind == "verbose_json", 0, itertools.count()
    for item in items:
        if not isinstance(item, Segment):
            if verbose:
                yield {"type": "transcript.progress", "progress": round(item, 4)}
            continue
        segment, number, text = item, next(numbers), transcript.text
        delta: dict[str, Any] = {"type": "transcript.text.delta", "delta": text[sent:]}
        delta |= {"start": segment.start, "end": segment.end}
        delta |= labels(segment, options) | logprobs_field([segment], options)
        sent = len(text)
        if format.kind == "diarized_json":
            whole = _diarized(number, segment, options)
            yield from (delta | {"segment_id": whole["id"]}, whole)
        elif verbose:
            yield delta | {
                "language": segment.language or transcript.language,
                "segment": _segment(number, segment) | labels(segment, options),
                "words": list(_words(segment)) if options.word_times else [],
            }
        else:
            yield delta
    reply = render(transcript, format if verbose else Format(), options)
    yield {"type": "transcript.text.done", **reply}
