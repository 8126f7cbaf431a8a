"""Parse a JSON body within limits, a window at a time.

`json.loads` keeps every other thread waiting until it ends, and a few megabytes of brackets
make it allocate gigabytes. Here it is given one window of the body at a time, and what each
value will cost is counted before the next is read. A library's streaming parser, such as ijson,
cannot do that for a string: it reports one only when it holds all of it, in several copies.
"""

import io
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from shared.errors import RequestError, TooLargeError
from shared.settings import MEBIBYTE, env_integer

_WINDOW = 65_536  # characters
_PAUSE_SECONDS = 1e-4  # after each window
_SMALL_BODY = 500_000  # bytes, up to which `json.load` parses a body in one call

# What Python takes for each kind of value and its place in a list or object, in bytes.
_NUMBER_COST, _STRING_COST, _KEY_COST, _CONTAINER_COST = 40, 16, 40, 200

_SPACE = re.compile(r"[ \t\n\r]*")
# Runs of a list's items, each followed by its comma.
NUMBERS = re.compile(r'[^\[\]{}"]*,')
_STRINGS = re.compile(r'(?:\s*+"(?:[^"\\]++|\\.)*+"\s*+,)++')
# As much of a string as there is, but never half of an escape.
_STRING_PART = re.compile(r'(?:[^"\\]++|\\u.{4}|\\[^u])*+', re.DOTALL)
_ESCAPE_LENGTH = len(r"\ud83d")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class JsonLimits:
    containers: int = 250_000  # lists and objects, and also the keys of one object
    megabytes: int = 256  # of memory, once parsed

    @classmethod
    def from_env(cls, body_megabytes: int) -> "JsonLimits":
        return cls(
            env_integer("MAX_JSON_CONTAINERS", cls.containers),
            env_integer("MAX_JSON_MB", max(cls.megabytes, body_megabytes * 5 // 4)),
        )


def _bytes_per_character(text: str) -> int:
    """Python stores a whole string at the width of its widest character."""
    widest = 0 if text.isascii() else ord(max(text))
    return 1 if widest < 0x100 else 2 if widest < 0x10000 else 4


class JsonReader:
    """Gives what `json.loads` gives. Each method reads one thing, from where the last ended."""

    def __init__(self, body: IO[bytes], limits: JsonLimits) -> None:
        encoding = json.detect_encoding(body.read(4))
        body.seek(0)
        self._source = io.TextIOWrapper(body, encoding, "surrogatepass", newline="")
        self._limits = limits
        self._text, self._at = "", 0
        self._passed = 0  # characters before the window
        self._ended = False
        self._containers = 0
        self._spare_bytes = limits.megabytes * MEBIBYTE

    def document(self) -> Any:
        value = self.read_object(self.read_field) if self.peek() == "{" else self.read_value()
        if self.peek():
            raise self._invalid("the end")
        return value

    def read_field(self, name: str) -> Any:
        """A value at the top of the body. A subclass may read some of them in its own way."""
        return self.read_value()

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._refill()
            if (character := self._text[self._at : self._at + 1]) not in (" ", "\t", "\n", "\r"):
                return character
            self._at = self._end_of(_SPACE)

    def looking_at(self, pattern: re.Pattern[str]) -> bool:
        self.peek()
        return pattern.match(self._text, self._at) is not None

    def read_value(self) -> Any:
        first = self.peek()
        if first == '"':
            return self._read_string()
        if first == "[":
            return self.read_list(self.read_value)
        if first == "{":
            return self.read_object(lambda name: self.read_value())
        self._count_memory(_NUMBER_COST)
        return self.read_scalar()

    def read_scalar(self) -> Any:
        """The caller has seen that no list, object or string comes next."""
        try:
            value, self._at = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError:
            raise self._invalid("a value") from None
        return value

    def read_list(self, read_item: Callable[[], Any]) -> list[Any]:
        self.count_container()
        items: list[Any] = []
        for _ in self.each_item():
            while run := self.read_run(NUMBERS) or self.read_run(_STRINGS):
                if isinstance(run[0], str):
                    self._count_memory(sum(map(sys.getsizeof, run)) + _STRING_COST * len(run))
                else:
                    self._count_memory(_NUMBER_COST * len(run))
                items += run
            items.append(read_item())
        return items

    def read_object(self, read_member: Callable[[str], Any]) -> dict[str, Any]:
        self.count_container()
        members: dict[str, Any] = {}
        for _ in self.each_item("}"):
            if self.peek() != '"':
                raise self._invalid("a name in double quotes")
            self._count_memory(_KEY_COST)
            name = self._read_string()
            if not self._take(":"):
                raise self._invalid("':'")
            members[name] = read_member(name)
            self._check_count(len(members), "keys in one object")
        return members

    def each_item(self, closing: str = "]") -> Iterator[None]:
        """Go through the list or object that opens here. The caller reads an item at each turn."""
        self._at += 1
        if self._take(closing):
            return
        yield
        while self._take(","):
            yield
        if not self._take(closing):
            raise self._invalid(f"',' or '{closing}'")

    def read_run(self, pattern: re.Pattern[str]) -> list[Any]:
        """Parse in one call the items that a pattern matches here. Each ends with its comma."""
        self.peek()
        if not (run := pattern.match(self._text, self._at)):
            return []
        try:
            items: list[Any] = json.loads(f"[{run[0]}0]")[:-1]
        except json.JSONDecodeError as error:
            self._at += error.pos - 1
            raise self._invalid("a value or ','") from None
        self._at = run.end()
        return items

    def count_container(self) -> None:
        self._containers += 1
        self._check_count(self._containers, "lists and objects")
        self._count_memory(_CONTAINER_COST)

    def string_parts(self) -> Iterator[str]:
        """The string that opens here, a window at a time."""
        self._at += 1
        closed = False
        while not closed:
            self._refill()
            end = self._end_of(_STRING_PART)
            closed = self._text.startswith('"', end)
            try:
                part: str = json.loads(f'"{self._text[self._at : end]}"')
            except json.JSONDecodeError as error:
                self._at += error.pos - 1
                raise self._invalid("a valid escape in the string") from None
            if not closed and self._ended:
                raise self._invalid("the end of the string")
            if not closed and "\ud800" <= part[-1] <= "\udbff" and self._text[end - 1].isascii():
                # An escaped surrogate pair may be cut in two, so leave its start for the next part.
                part, end = part[:-1], end - _ESCAPE_LENGTH
            self._at = end + closed
            yield part

    def _read_string(self) -> str:
        self._count_memory(sys.getsizeof("") + _STRING_COST)
        text, width = "", 1
        for part in self.string_parts():
            wider = max(width, _bytes_per_character(part))
            self._count_memory(len(text) * (wider - width) + len(part) * wider)
            text += part  # CPython grows it in place, where a join would hold it twice
            width = wider
        return text

    def _refill(self) -> None:
        if len(self._text) - self._at < _WINDOW and not self._ended:
            # Reading frees the GIL too briefly for a thread to take it, yet restarts its wait.
            time.sleep(_PAUSE_SECONDS)
            more = self._source.read(2 * _WINDOW)
            self._passed += self._at
            self._text, self._at = self._text[self._at :] + more, 0
            self._ended = len(more) < 2 * _WINDOW

    def _end_of(self, pattern: re.Pattern[str]) -> int:
        found = pattern.match(self._text, self._at)
        return found.end() if found else self._at

    def _take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def _invalid(self, expected: str) -> ValueError:
        return ValueError(f"Expecting {expected} (char {self._passed + self._at})")

    def _check_count(self, count: int, what: str) -> None:
        if count > self._limits.containers:
            limit = f"{self._limits.containers:,} {what} (MAX_JSON_CONTAINERS)"
            raise TooLargeError(f"The JSON body has more than {limit}")

    def _count_memory(self, size: int) -> None:
        self._spare_bytes -= size
        if self._spare_bytes < 0:
            limit = f"{self._limits.megabytes} MiB of memory (MAX_JSON_MB)"
            raise TooLargeError(f"The JSON body's values would take more than {limit}")


def read_json_body(
    body: IO[bytes], limits: JsonLimits, reader: type[JsonReader] = JsonReader
) -> dict[str, Any]:
    size = body.seek(0, io.SEEK_END)
    body.seek(0)
    # Nothing costs more for its two bytes than `[]`, so a small body cannot exceed either limit.
    most_containers = min(limits.containers, limits.megabytes * MEBIBYTE // _CONTAINER_COST)
    try:
        small = size <= min(_SMALL_BODY, 2 * most_containers)
        data = json.load(body) if small else reader(body, limits).document()
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object")
    return data
