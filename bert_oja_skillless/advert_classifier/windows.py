"""Cut a text that is too long for one pass into windows, and combine their logits."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from advert_classifier.tokens import ClassifierTokenizer, Text, Tokens


def _parts(ids: list[int], count: int) -> list[list[int]]:
    """Equal parts, so that no last one is left with a few tokens and no context."""
    return [ids[len(ids) * n // count : len(ids) * (n + 1) // count] for n in range(count)]


def cut(sides: list[list[int]], room: int) -> list[list[list[int]]]:
    """Each window's sides, which together have at most `room` tokens.

    The shorter text of a pair is whole in every window if it takes at most half the room.
    Otherwise the two texts advance together, since every part with every other is quadratic.
    """
    if len(sides) == 1:
        return [[part] for part in _parts(sides[0], math.ceil(len(sides[0]) / room) or 1)]
    swapped = len(sides[0]) > len(sides[1])
    shorter, longer = sides[::-1] if swapped else sides
    beside = _parts(shorter, math.ceil(len(shorter) / (room // 2)) or 1)
    count = max(len(beside), math.ceil(len(longer) / (room - max(map(len, beside)))))
    pairs = ([beside[n * len(beside) // count], p] for n, p in enumerate(_parts(longer, count)))
    return [pair[::-1] if swapped else pair for pair in pairs]


def windows(tokenizer: ClassifierTokenizer, text: Text, length: int) -> Iterator[Tokens]:
    """At least one window of up to `length` tokens. Only one block of the text is held at once."""
    room = tokenizer.room(len(text.sides), length)
    blocks = itertools.zip_longest(*map(tokenizer.in_blocks, text.sides))
    sides: list[list[int]] = [[] for _ in text.sides]
    for latest in itertools.chain([next(blocks, sides)], blocks):
        # When one text of a pair ends, its last block stays beside the rest of the other.
        sides = [new or old for new, old in zip(latest, sides, strict=True)]
        yield from map(tokenizer.with_special_tokens, cut(sides, room))


def mean_logits(logits: np.ndarray, lengths: np.ndarray, function: str) -> np.ndarray:
    """The logits that `function` turns into the mean of the windows' scores, weighted by length.

    A mean of the logits themselves would let one extreme window outvote several others.
    """
    shares = (lengths / lengths.sum())[:, None]

    def log_mean(log_scores: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(log_scores + np.log(shares))

    if function == "softmax":
        return log_mean(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
    if function == "sigmoid":
        return log_mean(-np.logaddexp(0, -logits)) - log_mean(-np.logaddexp(0, logits))
    return (logits * shares).sum(0)
