"""Three ways to run a language model's one-token step on a preallocated cache.

A cache is a tensor [2 * layers, rows, key heads, room, width]: each layer's keys, then values.
The caller writes each prompt into it, keeps its live rows first, and passes one token for each.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels.cuda_graph import capture
from shared.kernels.step_graph import StepGraph
from shared.runtime.arena import Arenas, Step
from shared.runtime.device import Runtime, use_threads

# (tokens [rows], positions [rows], cache) to logits [rows, vocabulary], with no trip to the host.
Forward = Callable[[Tensor, Tensor, Tensor], Tensor]

_ROOM_MULTIPLE = 128


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    key_heads: int
    head_width: int

    def shape(self, rows: int, room: int) -> tuple[int, ...]:
        return 2 * self.layers, rows, self.key_heads, room, self.head_width


class Steps(Protocol):
    def open(
        self, rows: int, room: int, /
    ) -> contextlib.AbstractContextManager[tuple[Tensor, Step]]:
        """A cache of at least this size, and its step. Several may be open at once."""


class CachedAttention:
    """One step's attention, for a `Forward` to call once a layer."""

    def __init__(self, cache: Tensor, positions: Tensor) -> None:
        self._cache, self._positions = cache, positions
        self._rows = torch.arange(len(positions), device=cache.device)
        unseen = torch.arange(cache.shape[3], device=cache.device) > positions[:, None, None, None]
        self._mask = cache.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes [rows, heads or key heads, width], and gives [rows, heads * width]."""
        keys, values = self._cache[2 * layer], self._cache[2 * layer + 1]
        keys[self._rows, :, self._positions] = key
        values[self._rows, :, self._positions] = value
        # The heads that share a key head stand where several queries would.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        return F.scaled_dot_product_attention(grouped, keys, values, self._mask).flatten(1)


class EagerSteps:
    """Torch on a CPU, which computes only the live rows and the positions in use."""

    def __init__(self, forward: Forward, layout: CacheLayout, runtime: Runtime) -> None:
        self._forward, self._layout, self._runtime = forward, layout, runtime

    @contextlib.contextmanager
    def open(self, rows: int, room: int) -> Iterator[tuple[Tensor, Step]]:
        cache = torch.zeros(self._layout.shape(rows, room), dtype=self._runtime.dtype)

        def step(tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
            use_threads(self._runtime.threads)
            used = cache[:, : len(tokens), :, : max(positions) + 1]
            return self._forward(torch.tensor(tokens), torch.tensor(positions), used)

        yield cache, step


class GraphSteps:
    """The 8-bit graph. Its input "embedded" [rows, 1, width] is `embed(tokens, positions)`."""

    def __init__(
        self, graph: StepGraph, embed: Callable[[Tensor, Tensor], Tensor], layout: CacheLayout
    ) -> None:
        self._graph, self._embed, self._layout = graph, embed, layout

    @contextlib.contextmanager
    def open(self, rows: int, room: int) -> Iterator[tuple[Tensor, Step]]:
        cache = torch.empty(self._layout.shape(rows, room))
        bound = functools.cache(lambda live: self._graph.bind(cache[:, :live]))

        def step(tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
            embedded = self._embed(torch.tensor(tokens), torch.tensor(positions))[:, None]
            logits: Tensor = bound(len(tokens))([at + 1 for at in positions], embedded=embedded)
            return logits

        yield cache, step


class CapturedSteps:
    """A CUDA graph for each size of cache. Sizes are rounded up, so that few are needed."""

    def __init__(self, forward: Forward, layout: CacheLayout, runtime: Runtime) -> None:
        self._forward, self._layout, self._runtime = forward, layout, runtime
        self._arenas = Arenas(runtime.device, runtime.dtype)

    @contextlib.contextmanager
    def open(self, rows: int, room: int) -> Iterator[tuple[Tensor, Step]]:
        shape = self._layout.shape(1 << (rows - 1).bit_length(), room + -room % _ROOM_MULTIPLE)
        with self._arenas.lend() as arena:
            (cache,) = arena.carve(shape)
            step = arena.step(shape, lambda: self._capture(cache))
            yield cache.zero_(), step  # a mask does not hide a NaN that an earlier batch left

    def _capture(self, cache: Tensor) -> Step:
        rows, forward = cache.shape[1], self._forward
        inputs = torch.zeros(2, rows, dtype=torch.int64, device=cache.device)
        replay = capture(lambda: forward(inputs[0], inputs[1], cache), self._runtime)

        def step(tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
            idle = [0] * (rows - len(tokens))
            inputs.copy_(torch.tensor([[*tokens, *idle], [*positions, *idle]]))
            return replay()[: len(tokens)]

        return step


def torch_steps(forward: Forward, layout: CacheLayout, runtime: Runtime) -> Steps:
    return (CapturedSteps if runtime.on_gpu else EagerSteps)(forward, layout, runtime)
