"""CUDA graphs and compilation, each of which steps aside when it fails."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from shared.kernels.fused import agree
from shared.runtime.device import Runtime
from shared.stats import report_fallback

Function = Callable[[], Tensor]

_MOST_GRAPHS = 256


class GraphMemory:
    """The working memory of graphs that never run at the same time."""

    def __init__(self, runtime: Runtime) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(runtime.device)
        self._first: torch.cuda.CUDAGraph | None = None  # torch closes a pool that has no graph
        with torch.cuda.stream(self._stream):  # cuBLAS sets up a stream at its first product there
            square = torch.zeros(16, 16, dtype=runtime.dtype, device=runtime.device)
            torch.addmm(square[0], square, square @ square)

    def capture(self, function: Function) -> Function:
        """Runs nothing. `torch.cuda.graph` would also empty the allocator's cache each time."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        self._first = self._first or graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class Graphs:
    """Functions of tensors whose addresses stay fixed, each captured at its first call."""

    def __init__(self, memory: GraphMemory) -> None:
        self._memory = memory
        self._replays: OrderedDict[Hashable, Function | None] = OrderedDict()

    def run(self, key: Hashable, function: Function, state: Sequence[Tensor] = ()) -> Tensor:
        """The result holds only until the next graph runs. `state` is what a call changes."""
        if key in self._replays:
            self._replays.move_to_end(key)
            return (self._replays[key] or function)()
        before = [tensor.clone() for tensor in state]
        expected = function()  # libraries set themselves up in it, which cannot be captured

        def again(call: Function) -> Tensor:
            for tensor, saved in zip(state, before, strict=True):
                tensor.copy_(saved)
            return call()

        try:
            replay = self._replays[key] = self._memory.capture(function)
            if not agree(again(replay), expected):
                raise ArithmeticError("its result differs from the eager one")
        except Exception as error:
            report_fallback("cuda_graph", f"Running without a CUDA graph, which failed: {error}")
            self._replays[key], expected = None, again(function)
        if len(self._replays) > _MOST_GRAPHS:
            self._replays.popitem(last=False)
        return expected


def fast_encoder(
    function: Callable[[Tensor], Tensor], clip: Tensor, runtime: Runtime
) -> Callable[[Tensor], Tensor]:
    """An encoder of one clip, as a graph for each shape. That of `clip` is prepared here.

    A window's 1,500 rows fill a card, and alone a clip's rounding cannot depend on its neighbours.
    """
    if not runtime.host_bound:
        return function
    graphs, inputs = Graphs(GraphMemory(runtime)), functools.cache(clip.new_empty)

    def captured(features: Tensor) -> Tensor:
        fixed = inputs(features.shape).copy_(features)
        return graphs.run(features.shape, lambda: function(fixed)).clone()

    if runtime.on_gpu and runtime.settings.compile:
        try:
            compiled = torch.compile(function, mode=runtime.settings.compile_mode)
            for _ in range(3):  # reduce-overhead mode records its own graph in a later call
                compiled(clip)
            # Only for whole windows, since compiling a shape takes a minute.
            return lambda x: compiled(x).clone() if x.shape == clip.shape else captured(x)
        except Exception as error:
            report_fallback("compile", f"Running without compilation, which failed: {error}")
    captured(clip)
    return captured
