"""How the KV cache is divided. Sequences in one pool share a step."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

# A CPU commits memory only where it is written, so one pool holds all lengths up to this.
_LAZY_CAPACITY = 2048
_SHORTEST_CAPTURE = 128


@dataclass(frozen=True)
class Pool:
    slots: int
    capacity: int  # positions in each beam's cache
    history: int  # tokens that each beam remembers, for penalties and rules
    beams: int = 1
    beam_groups: int = 1
    encoder_positions: int = 0
    captured: bool = False  # then a slot may use fewer beams and encoder positions than these
    private_to: Hashable = None  # the one request that uses it, after a step with others failed

    def shapes(self) -> list[tuple[int, int]]:
        """The slots and positions of each step that a captured pool can run, the cheapest first."""
        lengths = list(_growing(max(_SHORTEST_CAPTURE, self.capacity // 4), self.capacity, 2))
        return [(slots, length) for slots in _growing(1, self.slots, 4) for length in lengths]


def _growing(first: int, last: int, factor: int) -> Iterator[int]:
    while first < last:
        yield first
        first *= factor
    yield last


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class CachePlan:
    cache_bytes: int
    max_sequences: int
    position_bytes: int
    max_positions: int
    encoder_positions: int = 0
    beam_widths: tuple[int, ...] = ()  # of the pools that are captured at start-up, if any are
    lazy: bool = True  # memory costs nothing until it is written
    mixes_windows: bool = False  # a step takes slots with any encoder windows, and pads none

    def slot_bytes(self, beams: int, positions: int, encoder_positions: int) -> int:
        return self.position_bytes * (beams * positions + encoder_positions)

    def captured_pools(self) -> list[Pool]:
        """A few length classes for each beam width. Each may take half of what is left."""
        window = self.encoder_positions
        # Beside an encoder's keys, a shorter class would save little.
        shortest = self.max_positions if window else 2 * _SHORTEST_CAPTURE
        classes = sorted(
            (self.slot_bytes(beams, capacity, window), beams, capacity)
            for beams in set(self.beam_widths)
            for capacity in _growing(shortest, self.max_positions, 4)
        )
        pools, left = [], self.cache_bytes
        for number, (size, beams, capacity) in enumerate(classes):
            share = left if number == len(classes) - 1 else left // 2
            slots = min(self.max_sequences, share // size)
            if slots:  # what fits no pool steps eagerly, in memory of its own
                pools.append(Pool(slots, capacity, capacity + 1, beams, 1, window, captured=True))
                left -= slots * size
        return pools

    def eager_pool(self, needs: Pool) -> Pool:
        """The pool that is made on demand for one slot with these `needs`."""
        capacity = min(self.max_positions, max(_LAZY_CAPACITY, _power_of_two(needs.capacity)))
        history = capacity + 1 if needs.history <= capacity + 1 else _power_of_two(needs.history)
        slots = self.max_sequences
        if not self.lazy:
            spare = self.cache_bytes // (4 if self.beam_widths else 1)
            size = self.slot_bytes(needs.beams, capacity, needs.encoder_positions)
            slots = max(1, min(slots, spare // size))
        window = self.encoder_positions if self.mixes_windows else needs.encoder_positions
        return Pool(slots, capacity, history, needs.beams, needs.beam_groups, window)


def can_hold(pool: Pool, needs: Pool) -> bool:
    """Whether a captured pool can take a slot. One beam is sampled, and several are searched."""
    beams = needs.beams <= pool.beams and (needs.beams > 1) == (pool.beams > 1)
    lengths = needs.capacity <= pool.capacity and needs.history <= pool.history
    return beams and lengths and needs.beam_groups == pool.beam_groups
