"""Copies between the host and a GPU, for which neither waits."""

import numpy as np
import torch
from torch import Tensor

from shared.runtime.device import Runtime

_ALIGNMENT = 16  # bytes, which kernels assume of a tensor's start


def upload(runtime: Runtime, *arrays: np.ndarray) -> list[Tensor]:
    """All in one copy. From memory that is not pinned, it would wait for the device's queue."""
    tensors = [*map(torch.from_numpy, arrays)]
    if not runtime.host_bound:
        return tensors
    sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays]

    def views(memory: Tensor) -> list[Tensor]:
        pairs = zip(memory.split(sizes), tensors, strict=True)
        return [part[: like.nbytes].view(like.dtype).view(like.shape) for part, like in pairs]

    pinned = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=runtime.on_gpu)
    for view, tensor in zip(views(pinned), tensors, strict=True):
        view.copy_(tensor)
    return views(pinned.to(runtime.device, non_blocking=True))


class HostCopy:
    """Starts copying a tensor to the host. Any thread may wait for it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrived = tensor, None
        if tensor.is_cuda:
            self._copy, self._arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
            self._arrived.record()

    def read(self) -> np.ndarray:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.numpy()
