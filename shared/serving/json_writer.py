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
        yield '"'
        for start in range(0, len(value), _LONG_STRING):
            yield encoder.encode(value[start : start + _LONG_STRING])[1:-1]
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
    size = 0
    for piece in itertools.chain(*parts):
        held.append(piece.encode())
        size += len(piece)
        if size >= _CHUNK:
            yield b"".join(held)
            held, size = [], 0
    if held:
        yield b"".join(held)
