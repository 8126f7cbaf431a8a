"""The pages of the KV cache, as plain values. An entry is one position's keys and values."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

PAGE_ENTRIES = 16
SCRATCH_ENTRY = 0  # its page is never given out, so the idle slots of a captured step write there


def pages_for(entries: int) -> int:
    return -(-entries // PAGE_ENTRIES)


def entries_of(pages: Sequence[int]) -> np.ndarray:
    return (np.array(pages, np.int64)[:, None] * PAGE_ENTRIES + np.arange(PAGE_ENTRIES)).ravel()


@dataclass(frozen=True)
class CacheNeeds:
    """A sequence's needs, in entries."""

    own: int = 0  # when it starts
    shared: int = 0  # its encoder window and its prompt, which the prefill writes once
    a_step: int = 0  # one for each beam, or 0 if `own` covers all of its steps
    steps: int = 0  # at most


@dataclass
class BlockTable:
    """A sequence's pages. Its steps fill `own` from the start, with the beams side by side.

    No step writes to a shared page, so none has to be copied.
    """

    shared: list[int] = field(default_factory=list)
    own: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.shared) + len(self.own)

    def own_entry(self, number: int) -> int:
        return self.own[number // PAGE_ENTRIES] * PAGE_ENTRIES + number % PAGE_ENTRIES


class BlockManager:
    """Gives out the pages from 1 to `total`, and counts the sequences that hold each."""

    def __init__(self, total: int) -> None:
        self.total, self.used = total, 0
        self._freed: list[int] = []
        self._untouched = iter(range(1, total + 1))
        self._holders: Counter[int] = Counter()

    def new_pages(self, needs: CacheNeeds, sibling: BlockTable | None = None) -> int:
        """How many `allocate` takes. A sequence that needs more than the cache gets all of it."""
        shared = pages_for(needs.shared) if sibling is None else 0
        return min(self.total, shared + pages_for(needs.own))

    def allocate(self, needs: CacheNeeds, sibling: BlockTable | None = None) -> BlockTable:
        """With a `sibling` of the same prompt, the two hold the same shared pages."""
        pages = self._take(self.new_pages(needs, sibling))
        if sibling is None:
            return BlockTable(pages[: pages_for(needs.shared)], pages[pages_for(needs.shared) :])
        self._holders.update(sibling.shared)
        return BlockTable(sibling.shared, pages)

    def extend(self, table: BlockTable, pages: int) -> bool:
        """False if too few are free."""
        if enough := self.used + pages <= self.total:
            table.own += self._take(pages)
        return enough

    def free(self, table: BlockTable) -> None:
        for page in (*table.shared, *table.own):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._freed.append(page)
                self.used -= 1

    def _take(self, count: int) -> list[int]:
        pages = [self._freed.pop() if self._freed else next(self._untouched) for _ in range(count)]
        self.used += count
        self._holders.update(pages)
        return pages
