"""CUDA graphs and compilation, each of which warns and steps aside when it fails."""

from collections.abc import Callable

import torch
from loguru import logger
from torch import Tensor

from shared.runtime.device import Runtime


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
