"""Decide which texts are computed together."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from advert_classifier.tokens import Text, Tokens, runs_within

# Logits [texts, labels] in float32, for texts in order of length.
Model = Callable[[Sequence[Tokens]], np.ndarray]

_GROUP_CHARACTERS = 20_000_000
_TEXT_OVERHEAD = 80  # a text's bookkeeping takes as much memory as this many characters' tokens


def memory_groups(texts: Iterable[Text]) -> Iterator[list[Text]]:
    """A request's texts, in runs whose tokens may all be held at once."""
    return runs_within(
        texts, _GROUP_CHARACTERS, lambda text: _TEXT_OVERHEAD + len(text.first) + len(text.second)
    )


def plan(texts: Sequence[Tokens], budget: int) -> tuple[list[list[Tokens]], list[int]]:
    """Batches of distinct texts, shortest first, and each text's place among them all.

    A batch holds at most `budget` tokens, unless it is a single text.
    """
    distinct = sorted(dict.fromkeys(texts), key=lambda tokens: tokens.length)
    batches = list(runs_within(distinct, budget, lambda tokens: tokens.length))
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
