"""torch's own fused operators for a GPU, which need no compiler. They are private to it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels.operators import Heads, Packing
from shared.runtime.device import is_ampere

_CAUSAL_FROM_THE_END = 2  # the memory-efficient kernel's name for our kind of mask
_BAND_ROWS = 64  # queries that share a run of keys, where a window has to be a mask


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """cuBLAS applies the tanh form as it writes the product."""
    rows = torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True)
    return rows.unflatten(0, x.shape[:-1])


def packed_attention(
    heads: Heads,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    packings: tuple[Packing, Packing],
    causal: bool,
) -> Tensor:
    """FlashAttention, or the memory-efficient kernel for a T4 and for float32."""
    sizes = *(one.starts for one in packings), *(one.longest for one in packings)
    if query.dtype != torch.float32 and is_ampere(query.device):
        window = {"window_size_left": heads.window, "window_size_right": heads.window}
        mixed, *_ = torch.ops.aten._flash_attention_forward(
            query, keys, values, *sizes, 0.0, causal, False, scale=heads.scale, **window
        )
        return mixed.flatten(1)
    if (groups := query.shape[1] // keys.shape[1]) > 1:
        keys, values = keys.repeat_interleave(groups, 1), values.repeat_interleave(groups, 1)
    if heads.window is not None:
        return _attend_in_bands(heads.scale, heads.window, query, keys, values, packings[0].starts)
    mask = _CAUSAL_FROM_THE_END if causal else 0
    mixed, *_ = torch.ops.aten._efficient_attention_forward(
        query[None], keys[None], values[None], None, *sizes, 0.0, mask, scale=heads.scale
    )
    return mixed[0].flatten(1)


def _attend_in_bands(
    scale: float, window: int, query: Tensor, keys: Tensor, values: Tensor, starts: Tensor
) -> Tensor:
    """Local attention for the memory-efficient kernel, which has no window on both sides.

    All the rows are cut into equal blocks, and a mask keeps the sequences apart. So no shape
    depends on the lengths, and a graph can replay it.
    """
    count, span = len(query), _BAND_ROWS + 2 * window
    extra = -count % _BAND_ROWS
    rows = torch.arange(-window, count + extra + window, dtype=starts.dtype, device=starts.device)
    sequences = torch.searchsorted(starts, rows, right=True)
    near_rows, near_sequences = (one.unfold(0, span, _BAND_ROWS) for one in (rows, sequences))
    own = slice(window, window + _BAND_ROWS)
    mask = (near_rows[:, own, None] - near_rows[:, None]).abs() <= window
    mask &= near_sequences[:, own, None] == near_sequences[:, None]
    # A masked key is still multiplied, and the rows after the last sequence may hold NaN.
    unused = (rows[window : window + count] >= starts[-1])[:, None, None]

    def in_blocks(x: Tensor, margin: int) -> Tensor:
        padded = F.pad(x.masked_fill(unused, 0), (0, 0, 0, 0, margin, extra + margin))
        return padded.unfold(0, _BAND_ROWS + 2 * margin, _BAND_ROWS).mT

    parts = in_blocks(query, 0), in_blocks(keys, window), in_blocks(values, window)
    mixed = F.scaled_dot_product_attention(*parts, mask[:, None], scale=scale)
    return mixed.transpose(1, 2).flatten(0, 1)[:count].flatten(1)
