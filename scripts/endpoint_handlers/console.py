"""Everything the command prints goes through here, so that no token or secret can."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

_HUB_TOKEN = re.compile(r"\b(?:hf|api_org)_[A-Za-z0-9_]{30,}")
_SHORT_SECRET = 8  # characters. A shorter one is hidden only as a whole word, or no text would last

_secrets: list[str] = []


class Failure(Exception):
    """Stops a command. Its message is all that the user needs to see."""


def keep_secret(value: str) -> None:
    """Never print this value, even as a server might quote it."""
    _secrets.extend({value, value.strip() or value, json.dumps(value)[1:-1], repr(value)[1:-1]})
    _secrets.sort(key=len, reverse=True)  # one may hold another


def redacted(text: str) -> str:
    for secret in _secrets:
        short = len(secret) < _SHORT_SECRET
        pattern = rf"(?<!\w){re.escape(secret)}(?!\w)" if short else re.escape(secret)
        text = re.sub(pattern, "<secret>", text)
    # A token of any shape can only be in play once the Hub's client is loaded.
    hub = sys.modules.get("huggingface_hub")
    if token := hub and hub.get_token():
        text = re.sub(rf"(?<![\w/.-]){re.escape(token)}(?![\w/-])", "<token>", text)
    return _HUB_TOKEN.sub("<token>", text)


def say(message: str = "") -> None:
    print(redacted(message), flush=True)


def _redacted_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_redacted_values, value))
    return redacted(value) if isinstance(value, str) else value


def say_json(report: dict[str, Any]) -> None:
    print(json.dumps(_redacted_values(report)), flush=True)


def note(message: str) -> None:
    """A remark. It goes to standard error, since standard output may hold results."""
    with tqdm.external_write_mode(sys.stderr):  # clear of a progress bar
        print(redacted(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"Warning: {message}")


def complain(message: str) -> None:
    note(f"Error: {message}")


def indented(lines: Iterable[str]) -> str:
    return "\n".join(f"  {line}" for line in lines)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, with its first column on the left and its figures on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def printable(line: str) -> str:
    """Users' text may hold line breaks, and codes that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


@contextlib.contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Engines and their child processes log to standard output, which is for results."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
