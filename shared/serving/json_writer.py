"""Write a reply as JSON a chunk at a time, so that a large one is never whole in memory.

An iterator is written as a list, and is read only once everything before it has been written.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

_CHUNK = 1_000_000  # characters
_LONG_STRING = 65_536
_LONG_LIST = 1024

BODY = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# Some clients split events at any Unicode line break, so an event is ASCII.
EVENT = json.JSONEncoder()


class _InString(str):
    """A piece that leaves a string open."""


class Unfinished(bytes):
    """A chunk that nothing may follow but the rest of its string or event."""


def _is_large(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) > _LONG_STRING
    if isinstance(value, dict):
        return len(value) > _LONG_LIST or any(map(_is_large, value.values()))
    if isinstance(value, list | tuple):
        return len(value) > _LONG_LIST or any(map(_is_large, value))
    return hasattr(value, "__next__")  # much quicker than isinstance, and asked of every value


def json_pieces(value: Any, encoder: json.JSONEncoder = BODY) -> Iterator[str]:
    """Joined, these are `encoder.encode(value)`."""
    if not _is_large(value):
        yield encoder.encode(value)
    elif isinstance(value, str):
        yield _InString('"')
        for start in range(0, len(value), _LONG_STRING):
            yield _InString(encoder.encode(value[start : start + _LONG_STRING])[1:-1])
        yield '"'
    elif isinstance(value, dict):
        for number, (name, member) in enumerate(value.items()):
            # The encoder also turns a key that is a number into a string.
            key = encoder.encode({name: 0})[1:-2]
            yield (encoder.item_separator if number else "{") + key
            yield from json_pieces(member, encoder)
        yield "}"
    else:
        yield "["
        for number, item in enumerate(value):
            if number:
                yield encoder.item_separator
            yield from json_pieces(item, encoder)
        yield "]"


def chunks(*parts: Iterable[str]) -> Iterator[bytes]:
    """The parts' pieces in UTF-8, gathered so that each chunk is worth a write."""
    held: list[bytes] = []
    size, cut_in_string = 0, False
    for piece in itertools.chain(*parts):
        held.append(piece.encode())
        size += len(piece)
        in_string = isinstance(piece, _InString)
        # A string that was cut is finished at once, since what comes after it may take long.
        if size >= _CHUNK or (cut_in_string and not in_string):
            cut_in_string = in_string
            yield Unfinished(b"".join(held)) if in_string else b"".join(held)
            held, size = [], 0
    if held:
        yield b"".join(held)
