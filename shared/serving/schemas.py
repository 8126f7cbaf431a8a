"""Request bodies for /docs. The handlers check them, so that every route refuses alike."""

from collections.abc import Sequence
from typing import Any

_TEXT = {"type": "string"}
_FILE = {"type": "string", "format": "binary"}
_FLAG = {"type": "boolean", "default": False}


def _number(low: float, high: float, default: float) -> dict[str, Any]:
    return {"type": "number", "minimum": low, "maximum": high, "default": default}


def _count(default: int) -> dict[str, Any]:
    return {"type": "integer", "minimum": 1, "default": default}


def _one_or_more(item: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _body(content_type: str, properties: dict[str, Any]) -> dict[str, Any]:
    """The first property is the one that is required."""
    schema = {"type": "object", "required": list(properties)[:1], "properties": properties}
    return {"requestBody": {"required": True, "content": {content_type: {"schema": schema}}}}


def inference_schema(takes_audio: bool) -> dict[str, Any]:
    properties = {"inputs": _one_or_more(_TEXT), "parameters": {"type": "object"}}
    schema = _body("application/json", properties)
    if takes_audio:
        schema["requestBody"]["content"]["application/octet-stream"] = {"schema": _FILE}
    return schema


def transcription_schema(formats: Sequence[str]) -> dict[str, Any]:
    granularity = {"type": "string", "enum": ["segment", "word"]}
    properties = {
        "file": _FILE,
        "model": _TEXT | {"description": "Any value is accepted"},
        "language": _TEXT | {"description": "An ISO 639-1 code"},
        "prompt": _TEXT,
        "temperature": _number(0, 1, 0),
        "response_format": _TEXT | {"enum": list(formats), "default": "json"},
        "timestamp_granularities[]": {"type": "array", "items": granularity},
        "stream": _FLAG,
    }
    return _body("multipart/form-data", properties)


def completion_schema() -> dict[str, Any]:
    properties = {
        "prompt": _one_or_more(_TEXT),
        "model": _TEXT | {"description": "Any value is accepted"},
        "max_tokens": _count(16),
        "n": _count(1),
        "temperature": _number(0, 2, 1),
        "top_p": _number(0, 1, 1),
        "presence_penalty": _number(-2, 2, 0),
        "frequency_penalty": _number(-2, 2, 0),
        "stop": _one_or_more(_TEXT),
        "seed": {"type": "integer"},
        "echo": _FLAG,
        "stream": _FLAG,
    }
    return _body("application/json", properties)
