"""Bodies that are cheap to send and could be costly to serve."""

import base64
import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import soundfile

Shape = Callable[[int], bytes]  # makes a JSON value of about that many bytes

MEGABYTE = 1_000_000
HOLE = "@hole@"

SHORT = {"max_new_tokens": 1}
SPLIT = {"split_sentences": True}
CLIP = [0.0] * 100
# For each route, requests with a HOLE where something large can go.
TEMPLATES: dict[tuple[str, str], list[dict[str, Any]]] = {
    ("custom_gpt", "/"): [
        {"inputs": HOLE, "parameters": SHORT | {"repetition_penalty": 2}},
        {"inputs": [HOLE], "parameters": SHORT | {"num_return_sequences": 64}},
        {"inputs": "a", "parameters": HOLE},
        {"inputs": "a", "parameters": {"stop": HOLE}},
    ],
    ("custom_gpt", "/v1/completions"): [
        {"prompt": HOLE, "max_tokens": 1, "n": 8, "echo": True, "stream": True},
        {"prompt": "a", "temperature": HOLE},
        {"prompt": "a", "stream": HOLE},
    ],
    ("bert_oja_skillless", "/"): [
        {"inputs": HOLE},
        {"inputs": HOLE, "parameters": SPLIT},
        {"inputs": {"text": "a", "text_pair": HOLE}},
        {"inputs": "a", "parameters": {"function_to_apply": HOLE}},
    ],
    ("whisper_vllm", "/"): [
        {"inputs": HOLE},
        {"inputs": {"raw": HOLE, "sampling_rate": 768_000}},
        {"inputs": CLIP, "parameters": {"timestamp_granularities": HOLE}},
        {"inputs": CLIP, "unknown": HOLE},
    ],
}
FORM_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")

_ITEMS = ("[]", "{}", "0", "0.0", "300", "null", '""', '"ab"', "[0]", "[0,0]", '{"text":"a"}')
_LETTERS = ("a", "я", "😀", " ", "\\n", "- ", "A.\\n", "a.", "\u0301", "\\ud800", "A" * 999 + "😀")


def repeated(unit: str, size: int) -> bytes:
    return unit.encode() * max(1, size // len(unit.encode()))


def list_of(item: str) -> Shape:
    return lambda size: b"[" + repeated(f"{item},", size) + f"{item}]".encode()


def string_of(letters: str) -> Shape:
    return lambda size: b'"' + repeated(letters, size) + b'"'


def _keys(size: int) -> bytes:
    return b"{" + b",".join(b'"%x":0' % number for number in range(min(size // 10, 10**6))) + b"}"


def _mixed(size: int) -> bytes:
    return b"[" + repeated("0,", size // 2) + string_of("a")(size // 2) + b"]"


def _silence_in_base64(size: int) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, np.zeros(size * 3 // 8, np.int16), 16_000, format="WAV")
    return b'"' + base64.b64encode(file.getvalue()) + b'"'


SHAPES: dict[str, Shape] = {
    **{f"list of {item}": list_of(item) for item in _ITEMS},
    **{f"string of {letters[-6:]!a}": string_of(letters) for letters in _LETTERS},
    "keys": _keys,
    "one long key": lambda size: b"{" + string_of("k")(size) + b":0}",
    "nested": lambda size: b"[" * (size // 2) + b"]" * (size // 2),
    "digits": lambda size: repeated("1", size),
    "numbers and a string": _mixed,
    "spaces": lambda size: repeated(" ", size) + b"0",
    "base64": _silence_in_base64,
}


def filled(template: dict[str, Any], value: bytes) -> bytes:
    """A JSON body, with `value` where the template has its HOLE."""
    return json.dumps(template).encode().replace(json.dumps(HOLE).encode(), value)


_PART = '--b\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
_FILE = _PART.format("file", '; filename="a"')
FORM = "multipart/form-data; boundary=b"
# The start, what is repeated, and the content type.
FORMS = {
    "a file of zeros": (_FILE, "\0", FORM),
    "a file of near boundaries": (_FILE, "\r\n--bx" + " " * 30, FORM),
    "many fields": ("", _PART.format("a", "") + "\r\n", FORM),
    "many files": ("", _FILE + "\r\n", FORM),
    "a long field": (_PART.format("prompt", ""), "я", FORM),
    "many headers": ("--b\r\n", "a: b\r\n", FORM),
    "a long header": ("--b\r\nContent-Disposition: form-data", "; a=b", FORM),
    "an encoded form": ("", "a=%20&", "application/x-www-form-urlencoded"),
}


def form_body(name: str, size: int) -> tuple[bytes, str]:
    start, unit, content_type = FORMS[name]
    return start.encode() + repeated(unit, size) + b"\r\n--b--\r\n", content_type
