"""CUDA graphs and compilation, each of which warns and steps aside when it fails."""

from collections.abc import Callable

import torch
from loguru import logger
from torch import Tensor

from shared.runtime.device import Runtime

_WARM_UP_RUNS = 2


def capture(step: Callable[[], Tensor], runtime: Runtime) -> Callable[[], Tensor]:
    """Replay `step` as a CUDA graph on a GPU. Elsewhere, give `step` back.

    It must use only tensors whose addresses stay fixed, and running it twice must be harmless.
    """
    if not runtime.on_gpu:
        return step
    try:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_RUNS):
                step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = step()
    except Exception as error:
        logger.warning("Running without a CUDA graph, whose capture failed: {}", error)
        return step

    def replay() -> Tensor:
        graph.replay()
        return output.clone()

    return replay


def compiled(function: Callable[..., Tensor], runtime: Runtime) -> Callable[..., Tensor]:
    """`torch.compile` on a GPU, unless it is turned off, until the first time that it fails."""
    if not (runtime.on_gpu and runtime.settings.compile):
        return function
    fast: Callable[..., Tensor] | None = None
    failed = False

    def call(*arguments: object) -> Tensor:
        nonlocal fast, failed
        if not failed:
            try:
                fast = fast or torch.compile(function, mode=runtime.settings.compile_mode)
                # In reduce-overhead mode the next call overwrites the result.
                return fast(*arguments).clone()
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:
                logger.warning("Running without compilation, which failed: {}", error)
                failed = True
        return function(*arguments)

    return call
