"""Memory that batches reuse: fresh pages are slow, and a CUDA graph needs fixed addresses."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

# Each live row's newest token and its position, to logits.
Step = Callable[[Sequence[int], Sequence[int]], Tensor]

_KEPT_STEPS = 32


class Arena:
    """One open batch's memory, with the steps that were bound to it or captured on it."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._memory = torch.zeros(0, device=device, dtype=dtype)
        self._steps: dict[Hashable, Step] = {}

    def carve(self, *shapes: Sequence[int]) -> list[Tensor]:
        """The same shapes give the same addresses, for as long as their steps are kept."""
        sizes = [math.prod(shape) for shape in shapes]
        if sum(sizes) > len(self._memory):
            self._steps.clear()
            self._memory = self._memory.new_zeros(0)  # so that the two never exist together
            # Zeros, since a mask does not hide a NaN.
            self._memory = self._memory.new_zeros(sum(sizes))
        parts = self._memory[: sum(sizes)].split(sizes)
        return [part.view(*shape) for part, shape in zip(parts, shapes, strict=True)]

    def step(self, key: Hashable, build: Callable[[], Step]) -> Step:
        step = self._steps.pop(key, None) or build()
        self._steps[key] = step  # the last used is last
        if len(self._steps) > _KEPT_STEPS:
            del self._steps[next(iter(self._steps))]
        return step


class Arenas:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._idle: list[Arena] = []

    @contextlib.contextmanager
    def lend(self) -> Iterator[Arena]:
        """After a failure the arena is dropped: it may hold NaN, or memory may be short."""
        arena = self._idle.pop() if self._idle else Arena(self._device, self._dtype)
        try:
            yield arena
        except GeneratorExit:  # its batch was finished or cancelled
            self._idle.append(arena)
            raise
        self._idle.append(arena)
