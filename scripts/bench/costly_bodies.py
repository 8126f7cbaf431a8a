"""Bodies that are cheap to send and could be costly to serve, and a measure of what they cost."""

import base64
import json
import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2 as httpx

from support.audio import silence, wav

MEGABYTE = 1_000_000
HOLE = "@hole@"

_ITEMS = ("[]", "{}", "0", "0.0", "300", "null", '""', '"ab"', "[0]", "[0,0]", '{"text":"a"}')
_LETTERS = ("a", "я", "😀", " ", "\\n", "- ", "A.\\n", "a.", "\u0301", "\\ud800", "A" * 999 + "😀")


def repeated(unit, size):
    return unit.encode() * max(1, size // len(unit.encode()))


def list_of(item):
    return lambda size: b"[" + repeated(f"{item},", size) + f"{item}]".encode()


def string_of(letters):
    return lambda size: b'"' + repeated(letters, size) + b'"'


def _keys(size):
    return b"{" + b",".join(b'"%x":0' % number for number in range(min(size // 10, 10**6))) + b"}"


def _mixed(size):
    return b"[" + repeated("0,", size // 2) + string_of("a")(size // 2) + b"]"


# Each makes a JSON value of about `size` bytes.
SHAPES = {
    **{f"list of {item}": list_of(item) for item in _ITEMS},
    **{f"string of {letters[-6:]!a}": string_of(letters) for letters in _LETTERS},
    "keys": _keys,
    "one long key": lambda size: b"{" + string_of("k")(size) + b":0}",
    "nested": lambda size: b"[" * (size // 2) + b"]" * (size // 2),
    "digits": lambda size: repeated("1", size),
    "numbers and a string": _mixed,
    "spaces": lambda size: repeated(" ", size) + b"0",
    "base64": lambda size: b'"' + base64.b64encode(wav(silence(size / 43_000))) + b'"',
}


def filled(template, value):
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


def form_body(name, size):
    start, unit, content_type = FORMS[name]
    return start.encode() + repeated(unit, size) + b"\r\n--b--\r\n", content_type


@dataclass
class Cost:
    status: int
    ending: bytes  # of the reply, which may be too large to keep
    reply_bytes: int
    seconds: float
    megabytes: float  # the most memory that the server added
    health_seconds: float  # the longest wait for /health meanwhile


def _memory(process, name):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{name}:\s+(\d+) kB", status)[1]) * 1024 / MEGABYTE


def measure(server, path, body, content_type="application/json"):
    done, waits = threading.Event(), [0.0]

    def ask_health():
        with httpx.Client(timeout=300) as http:
            while not done.wait(0.02):
                waits.append(http.get(f"{server.url}/health").elapsed.total_seconds())

    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forget the earlier peak
    before, started = _memory(server.process, "VmRSS"), time.monotonic()
    asker = threading.Thread(target=ask_health)
    asker.start()
    pieces = (body[start : start + MEGABYTE] for start in range(0, len(body), MEGABYTE))
    headers = {"Content-Type": content_type, "Content-Length": str(len(body))}
    ending, size = b"", 0
    try:
        with server.http.stream("POST", path, content=pieces, headers=headers) as reply:
            for chunk in reply.iter_bytes():
                ending, size = (ending + chunk)[-1000:], size + len(chunk)
    finally:
        done.set()
        asker.join()
    added = _memory(server.process, "VmHWM") - before
    return Cost(reply.status_code, ending, size, time.monotonic() - started, added, max(waits))
