"""Which controls a page has. Their types, limits and defaults come from the route's schema.

An option that is given no label here still gets a control, named after it, in "More options".
"""

from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from fastapi import FastAPI

from shared.options import Parameters, Schema
from shared.serving.protocols import SupportsTranscription
from shared.serving.schemas import body_fields

_FLAG: Schema = {"type": "boolean", "default": False}
_TYPES = ("boolean", "integer", "number", "string")


@dataclass(frozen=True)
class Control:
    label: str
    main: bool = True  # false puts it under "More options"
    hint: str = ""
    start: Any = None  # what it holds at first, where the page should differ from the default
    slider: tuple[float, float, float] | None = None  # its lowest, highest and step


_SPEECH = {
    "language": Control("Language"),
    "keywords": Control("Names and terms to expect", hint="Separated by commas"),
    "translate": Control("Translate into English"),
    "words": Control("Mark unsure words", start=True),
    "speakers": Control("Label the speakers"),
    "multilingual": Control("Label the languages"),
    "num_speakers": Control("Number of speakers", main=False),
    "channels": Control("Channels", main=False),
    "languages": Control("Possible languages", main=False, hint="Such as en, fr"),
    "prompt": Control("Prompt", main=False),
}
_LAYOUT = {
    "max_line_width": Control("Characters in a line"),
    "max_line_count": Control("Lines in a cue"),
    "min_cue_seconds": Control("Shortest cue, in seconds"),
    "max_cue_seconds": Control("Longest cue, in seconds"),
}
_CLASSIFIER = {
    "label_names": Control("Real label names", start=True),
    "html": Control("The advert is HTML"),
}
_COMPLETION = {
    "max_tokens": Control("New tokens", start=64, slider=(1, 512, 1)),
    "temperature": Control("Temperature", start=0.8, slider=(0, 2, 0.05)),
    "top_p": Control("Top p", start=0.95, slider=(0.05, 1, 0.05)),
    "n": Control("Sequences", start=1, slider=(1, 4, 1)),
    "seed": Control("Seed"),
    "stop": Control("Stop at", main=False, hint=r"\n is a new line"),
}
_CHAT = {
    "max_completion_tokens": Control("New tokens", slider=(1, 2048, 1)),
    "temperature": Control("Temperature", slider=(0, 2, 0.05)),
    "top_p": Control("Top p", slider=(0.05, 1, 0.05)),
    "seed": _COMPLETION["seed"],
    "stop": _COMPLETION["stop"],
}
# For a handler that has `complete`, but declares no options.
_OPENAI_TYPES = {"max_tokens": "integer", "n": "integer", "seed": "integer"}
_OPENAI_TYPES |= {"temperature": "number", "top_p": "number"}

# The page sets these itself, or they repeat another option, or they would not fit in a field.
_NOT_SPEECH = (
    *("file", "model", "stream", "response_format", "task", "hotwords"),
    *("known_speaker_names", "known_speaker_references", *_LAYOUT),
)
_NOT_CLASSIFIER = ("split_sentences", "top_k")
_NOT_COMPLETION = ("prompt", "model", "stream", "echo", "logprobs", "max_length")
_NOT_CHAT = (*_NOT_COMPLETION, "n", "top_logprobs")


def _scalar(schema: Schema) -> Schema:
    """The server takes one string for a list of them, so a text field serves for both."""
    return schema.get("items") or schema.get("anyOf", [schema])[0]


def _plain(name: str) -> Control:
    return Control(name.replace("_", " ").capitalize(), main=False)


def _controls(
    fields: Mapping[str, Schema], labelled: Mapping[str, Control], left_out: Container[str] = ()
) -> list[dict[str, Any]]:
    schemas = {name: _scalar(fields[name]) for name in (*labelled, *fields) if name in fields}
    return [
        {"name": name, "schema": schema, **asdict(labelled.get(name) or _plain(name))}
        for name, schema in schemas.items()
        if name not in left_out and schema.get("type") in _TYPES
    ]


def _speech(app: FastAPI, handler: SupportsTranscription) -> dict[str, Any]:
    from shared.speech.engine import UNSPACED_LANGUAGES  # only speech repos carry the package

    abilities, defaults = handler.pipeline.engine.abilities, handler.read_options(Parameters({}))
    fields = body_fields(app, "/v1/audio/transcriptions") | {"translate": _FLAG, "words": _FLAG}
    able = {
        "language": len(abilities.languages) > 1,
        "languages": abilities.detection,
        "multilingual": abilities.detection,
        "keywords": abilities.keywords,
        "translate": abilities.translation,
        "words": abilities.word_times,
    }
    unable = [name for name in able if not able[name]]
    return {
        "controls": _controls(fields, _SPEECH, (*_NOT_SPEECH, *unable)),
        "layout": _controls(body_fields(app, "/render"), _LAYOUT, ("response_format",)),
        "languages": sorted(abilities.languages),
        "unspacedLanguages": sorted(UNSPACED_LANGUAGES),
        "defaultLanguage": defaults.language,
        "expectedLanguage": defaults.expected_language,
        "detects": abilities.detection,
        "translatesLive": "task" in fields,
    }


def describe_controls(app: FastAPI, handler: Any, kind: str) -> dict[str, Any]:
    """What the page's scripts know of the model."""
    if kind == "speech":
        return _speech(app, handler)
    if kind == "classifier":
        fields = body_fields(app, "/")["parameters"]["properties"]
        return {"controls": _controls(fields, _CLASSIFIER, _NOT_CLASSIFIER)}
    if kind == "chat":
        return {"controls": _controls(body_fields(app, "/v1/chat/completions"), _CHAT, _NOT_CHAT)}
    fields = body_fields(app, "/v1/completions")
    for name, json_type in _OPENAI_TYPES.items():
        fields[name] = {"type": json_type} | fields.get(name, {})
    controls = _controls(fields, _COMPLETION, _NOT_COMPLETION)
    return {"controls": controls, "scoresTokens": "logprobs" in fields}
