"""CUDA graphs and compilation, each of which warns and steps aside when it fails."""

import functools
from collections.abc import Callable

import torch
from loguru import logger
from torch import Tensor

from shared.runtime.device import Runtime

_ENCODER_CLIPS = 8


class GraphCapturer:
    """Captures steps that never run at the same time, so that they can share working memory."""

    def __init__(self, runtime: Runtime) -> None:
        self._memory = torch.cuda.graph_pool_handle() if runtime.on_gpu else None

    def __call__(self, step: Callable[[], None]) -> Callable[[], None]:
        """Replay `step` as a CUDA graph on a GPU. Elsewhere, give `step` back.

        It must read and write only tensors whose addresses stay fixed. It is run once here.
        """
        if self._memory is None:
            return step
        try:
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step()  # libraries set themselves up in their first call, which cannot be captured
            torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
                step()
        except Exception as error:
            logger.warning("Running without a CUDA graph, whose capture failed: {}", error)
            return step
        return graph.replay


class HostCopy:
    """Starts copying a tensor to the host, and waits for it only when it is read."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrived = tensor, None
        if tensor.is_cuda:
            self._copy, self._arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
            self._arrived.record()

    def read(self) -> list[float]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.tolist()


class CapturedBatches:
    """`function` on any number of independent rows, as replays of 1, 2, 4 and so on.

    `largest` is a valid input with the most rows that one replay takes.
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], largest: Tensor, runtime: Runtime
    ) -> None:
        self._input = largest
        one = function(largest[:1])
        self._output = one.new_empty(len(largest), *one.shape[1:])

        def step(rows: int) -> None:
            self._output[:rows] = function(self._input[:rows])

        capture, most = GraphCapturer(runtime), len(largest)
        sizes = sorted({most, *(1 << n for n in range(most.bit_length()))}, reverse=True)
        self._replays = {rows: capture(functools.partial(step, rows)) for rows in sizes}

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = []
        for part in inputs.split(len(self._input)):
            self._input[: len(part)] = part  # the other rows keep earlier, valid inputs
            self._replays[min(rows for rows in self._replays if rows >= len(part))]()
            outputs.append(self._output[: len(part)].clone())
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def fast_encoder(
    function: Callable[[Tensor], Tensor], clip: Tensor, runtime: Runtime
) -> Callable[[Tensor], Tensor]:
    """An encoder for batches of inputs like `clip`. All that it runs is prepared here."""
    if not runtime.host_bound:
        return function
    captured = CapturedBatches(function, torch.stack([clip] * _ENCODER_CLIPS), runtime)
    if not (runtime.on_gpu and runtime.settings.compile):
        return captured
    try:
        # Only for one clip, which gains the most, since compiling each size takes a minute.
        compiled = torch.compile(function, mode=runtime.settings.compile_mode)
        for _ in range(3):  # reduce-overhead mode records its own graph in a later call
            compiled(clip[None])
    except Exception as error:
        logger.warning("Running without compilation, which failed: {}", error)
        return captured
    # In reduce-overhead mode the next call overwrites the result.
    return lambda clips: compiled(clips).clone() if len(clips) == 1 else captured(clips)
