"""Decide which texts are computed together."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from advert_classifier.tokens import Text, Tokens, runs_within

# Logits [texts, labels] in float32, for texts in order of length.
LogitsFunction = Callable[[Sequence[Tokens]], np.ndarray]

# Longer texts get batches of their own, since a part of a batch's cost goes by its longest text.
SHORT_TOKENS = 128
_GROUP_CHARACTERS = 20_000_000
_TEXT_OVERHEAD = 80  # a text's bookkeeping takes as much memory as this many characters' tokens


def memory_groups(texts: Iterable[Text]) -> Iterator[list[Text]]:
    """A request's texts, in runs whose tokens may all be held at once."""
    return runs_within(
        texts, _GROUP_CHARACTERS, lambda text: _TEXT_OVERHEAD + len(text.first) + len(text.second)
    )


class Planner:
    """Cuts texts into batches as they are tokenized, with each distinct text in only one.

    A batch is in order of length, and holds at most `budget` tokens unless it is a single text.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._texts: list[Tokens] = []
        self._rows: dict[Tokens, int] = {}
        self._held: list[Tokens] = []

    def add(self, texts: Sequence[Tokens], *, last: bool) -> list[list[Tokens]]:
        """The batches that are full by now, and after the `last` texts the rest too."""
        self._texts += texts
        new = [one for one in dict.fromkeys([*self._held, *texts]) if one not in self._rows]
        new.sort(key=_length)
        short = bisect.bisect(new, SHORT_TOKENS, key=_length)
        batches = [
            batch
            for alike in (new[:short], new[short:])
            for batch in runs_within(alike, self._budget, _length)
        ]
        self._held = batches.pop() if batches and not last else []
        self._rows.update(zip(itertools.chain(*batches), itertools.count(len(self._rows))))
        return batches

    def places(self) -> list[int]:
        """For each text that was added, its row among those of all the batches."""
        return list(map(self._rows.__getitem__, self._texts))


def _length(tokens: Tokens) -> int:
    return len(tokens.types)


def padding_groups(batch: Sequence[Tokens], waste: int) -> Iterator[Sequence[Tokens]]:
    """Cut a batch in order of length into runs that each need at most `waste` padding tokens."""
    start = real = 0
    for index, tokens in enumerate(batch):
        if (index - start) * tokens.length - real > waste:
            yield batch[start:index]
            start, real = index, 0
        real += tokens.length
    yield batch[start:]
