"""Which sequences run together, and where each lies in the cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """What one batch may hold. A single sequence always runs, even if it needs more."""

    positions: int
    rows: int = 64

    def share(self, rows: int, room: int) -> float:
        return max(rows / self.rows, rows * room / self.positions)

    def split(self, sequences: int, room: int) -> list[range]:
        """One prompt's sequences, in runs that each fit."""
        size = max(1, min(self.rows, self.positions // room))
        return [range(start, min(start + size, sequences)) for start in range(0, sequences, size)]

    def group(self, sizes: Sequence[tuple[int, int]]) -> list[list[int]]:
        """Indices of (rows, room) pairs, in groups that fit with each row at the longest room."""
        groups: list[list[int]] = []
        rows = 0
        for index in sorted(range(len(sizes)), key=lambda index: sizes[index][1]):
            more, room = sizes[index]
            if not groups or self.share(rows + more, room) > 1:
                groups.append([])
                rows = 0
            groups[-1].append(index)
            rows += more
        return groups


def pack_rows(live: Collection[int]) -> list[int]:
    """For each of the first rows, the live row that it should hold. As few as possible move."""
    movers = iter(sorted(row for row in live if row >= len(live)))
    return [row if row in live else next(movers) for row in range(len(live))]
