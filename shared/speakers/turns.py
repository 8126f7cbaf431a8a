"""Who speaks when, and what each speaker is called."""

import itertools
import string
from collections.abc import Container, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Turn:
    """Turns come in order of their starts. Two overlap where two people speak at once."""

    start: float
    end: float
    speaker: str
    known: bool = False  # `speaker` is a name from the request, and not a letter


def letters(taken: Container[str] = ()) -> Iterator[str]:
    """A to Z, then AA, AB and so on, less those that are known speakers' names."""
    for length in itertools.count(1):
        labels = map("".join, itertools.product(string.ascii_uppercase, repeat=length))
        yield from (label for label in labels if label not in taken)
