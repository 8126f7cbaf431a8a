"""How much of a GPU's memory is left for a KV cache."""

from collections.abc import Callable

import torch

from shared.runtime.device import Runtime
from shared.settings import MEBIBYTE

# For encodings, graphs captured later, rarer requests, and holes in the allocator's blocks.
_SPARE_SHARE, _LEAST_SPARE_BYTES = 0.06, 768 * MEBIBYTE


def spare_bytes(total: int) -> int:
    return max(_LEAST_SPARE_BYTES, int(total * _SPARE_SHARE))


def memory_left_by(runtime: Runtime, *works: Callable[[], None]) -> int:
    """In bytes, beside the peak of each. They add up, since a graph's memory serves no other."""
    device, peaks = runtime.device, 0
    for work in works:
        torch.cuda.reset_peak_memory_stats(device)
        work()
        peaks += torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return free - peaks - spare_bytes(total)
