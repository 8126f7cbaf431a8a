"""A preallocated cache of keys and values, whose rows can be copied and dropped."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor


class KeyValueCache:
    """Wraps a tensor [2 * layers, rows, heads, room, width]: each layer's keys, then values."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        _, rows, _, room, _ = tensor.shape
        self.lengths = [0] * rows
        # Equal stamps mark equal entries, so beams that share a past copy only where they part.
        self._stamps = np.zeros((rows, room), np.int64)
        self._last_stamp = 0

    def grow(self, row: int, count: int = 1) -> None:
        """Note that a row has `count` more positions."""
        start = self.lengths[row]
        self._last_stamp += 1
        self._stamps[row, start : start + count] = self._last_stamp
        self.lengths[row] = start + count

    def follow(self, parents: Sequence[int]) -> None:
        """Make each row i a copy of row `parents[i]`, and drop the rows after those."""
        copies = []
        for row, parent in enumerate(parents):
            end = self.lengths[parent]
            differing = np.flatnonzero(self._stamps[row, :end] != self._stamps[parent, :end])
            if differing.size:
                span = slice(int(differing[0]), end)
                copies.append((row, span, self.tensor[:, parent, :, span].clone()))
        for row, span, entries in copies:
            self.tensor[:, row, :, span] = entries
        self._stamps = self._stamps[list(parents)]
        self.lengths = [self.lengths[parent] for parent in parents]
