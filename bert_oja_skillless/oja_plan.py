"""Decide which texts are computed together."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from oja_tokens import Tokens

# Logits [texts, labels] in float32, for texts in order of length.
Model = Callable[[Sequence[Tokens]], np.ndarray]


def plan(texts: Sequence[Tokens], budget: int) -> tuple[list[list[Tokens]], list[int]]:
    """Batches of distinct texts, shortest first, and each text's place among them all.

    A batch holds at most `budget` tokens, unless it is a single text.
    """
    distinct = sorted(dict.fromkeys(texts), key=lambda tokens: tokens.length)
    batches: list[list[Tokens]] = []
    room = 0
    for tokens in distinct:
        if tokens.length > room:
            batches.append([])
            room = budget
        batches[-1].append(tokens)
        room -= tokens.length
    places = {tokens: place for place, tokens in enumerate(distinct)}
    return batches, [places[tokens] for tokens in texts]


def padding_groups(batch: Sequence[Tokens], waste: int) -> Iterator[Sequence[Tokens]]:
    """Cut a batch in order of length into runs that each need at most `waste` padding tokens."""
    start = real = 0
    for index, tokens in enumerate(batch):
        if (index - start) * tokens.length - real > waste:
            yield batch[start:index]
            start, real = index, 0
        real += tokens.length
    yield batch[start:]
