"""The GPU's code path on a CPU, with stand-ins for what only CUDA has."""

import contextlib
import itertools
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shared import stats
from shared.kernels import fused, reference, torch_fused
from shared.kernels.cuda_graph import GraphMemory
from shared.runtime.device import Runtime

HOST_READS = {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}


class Operators(TorchDispatchMode):
    """Records each call with its arguments and its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.calls.append((function, arguments, keywords or {}, result))
        return result

    @property
    def names(self):
        return [str(function) for function, *_ in self.calls]


def is_launch(function, arguments, keywords, result):
    """`to` and `contiguous` count as views, but may copy."""
    if function.is_view and isinstance(result, torch.Tensor):
        return result.untyped_storage().data_ptr() != arguments[0].untyped_storage().data_ptr()
    return not (function.is_view or "empty" in str(function))


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += getattr(function, "__name__", "") in HOST_READS
        return function(*arguments, **keywords or {})


def recorded(function):
    """As a CUDA graph, a replay repeats the operators on the same tensors, and runs no Python."""
    with Operators() as operators, HostReads() as reads:
        output = function()
    assert not reads.count, "a graph cannot read from the device"
    assert "aten.lift_fresh.default" not in operators.names, "a graph cannot copy from the host"
    calls = [
        (f, pytree.tree_flatten((a, k)), pytree.tree_leaves(r)) for f, a, k, r in operators.calls
    ]

    def replay():
        made = {}
        for operator, (leaves, shape), results in calls:
            given = pytree.tree_unflatten([made.get(id(leaf), leaf) for leaf in leaves], shape)
            new = pytree.tree_leaves(operator(*given[0], **given[1]))
            made.update((id(old), one) for old, one in zip(results, new, strict=True))
        return made[id(output)].clone()

    return replay


def _packed(query, keys, values, starts, key_starts, longest, most_keys, causal, scale, window):
    """What torch's two kernels for packed sequences compute. Other rows are left as they were.

    `window` is how many keys a query sees before its own and after it, where None means all.
    """
    left, right = window[0], 0 if causal else window[1]
    mixed = torch.full(query.shape, torch.nan, dtype=query.dtype)
    spans = (itertools.pairwise(one.tolist()) for one in (starts, key_starts))
    for (row, end), (first, last) in zip(*spans, strict=True):
        assert end - row <= longest and last - first <= most_keys
        if end > row:
            mask, own_key = torch.ones(end - row, last - first).bool(), last - first - end + row
            mask = mask if left is None else mask.triu(own_key - left)
            mask = mask if right is None else mask.tril(own_key + right)
            parts = (
                p.transpose(0, 1) for p in (query[row:end], keys[first:last], values[first:last])
            )
            own = F.scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=True)
            mixed[row:end] = own.transpose(0, 1)
    return mixed


def _flash(query, keys, values, *rest, scale, window_size_left=None, window_size_right=None):
    starts, key_starts, longest, most, dropout, causal, debug = rest
    sizes, window = (starts, key_starts, longest, most), (window_size_left, window_size_right)
    assert starts.dtype == torch.int32 and query.dtype != torch.float32 and not (dropout or debug)
    return _packed(query, keys, values, *sizes, causal, scale, window), *_UNUSED


def _efficient(query, keys, values, bias, starts, key_starts, longest, most, dropout, mask, scale):
    assert starts.dtype == torch.int32 and query.shape[2] == keys.shape[2] and mask in (0, 2)
    sizes = starts, key_starts, longest, most
    mixed = _packed(query[0], keys[0], values[0], *sizes, mask, scale, (None, None))
    return mixed[None], *_UNUSED[:3], longest, most


_UNUSED = [torch.empty(0)] * 4
# Through the dispatcher, so that each call is held to the real operator's signature.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_flash_attention_forward", _flash, "CPU")
_LIBRARY.impl("_efficient_attention_forward", _efficient, "CPU")


@contextlib.contextmanager
def as_on_a_gpu(*, triton=False, free_bytes=2**28):
    """Gives the functions that are captured. Without `triton`, plain torch stands in for it."""
    captured = []

    def capture(memory, function):
        captured.append(function)
        return function if triton else recorded(function)  # an interpreted kernel is no operator

    def memory_left_by(runtime, *works):
        for work in works:
            work()
        return free_bytes

    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.object(Runtime, "host_bound", True),
            mock.patch.multiple(GraphMemory, __init__=lambda *_: None, capture=capture),
            mock.patch("shared.generation.paged_runner.memory_left_by", memory_left_by),
            mock.patch("shared.kernels.linear.packing_works", lambda dtype: False),
        ):
            stack.enter_context(patch)
        if not triton:
            stack.enter_context(mock.patch.object(fused, "_triton_kernel", vars(reference).get))
            # On a CPU, torch fuses the other GELU.
            stack.enter_context(
                mock.patch.object(torch_fused, "linear_gelu", reference.linear_gelu)
            )
        stack.callback(stats.fallbacks.clear)
        fused.fused_operators.cache_clear()
        yield captured
