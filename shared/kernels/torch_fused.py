"""torch's own fused operators for a GPU, which need no compiler. They are private to it."""

import torch
from torch import Tensor

from shared.kernels.operators import Heads, Packing
from shared.runtime.device import is_ampere

_CAUSAL_FROM_THE_END = 2  # the memory-efficient kernel's name for our kind of mask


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
        mixed, *_ = torch.ops.aten._flash_attention_forward(
            query, keys, values, *sizes, 0.0, causal, False, scale=heads.scale
        )
        return mixed.flatten(1)
    if (groups := query.shape[1] // keys.shape[1]) > 1:
        keys, values = keys.repeat_interleave(groups, 1), values.repeat_interleave(groups, 1)
    mask = _CAUSAL_FROM_THE_END if causal else 0
    mixed, *_ = torch.ops.aten._efficient_attention_forward(
        query[None], keys[None], values[None], None, *sizes, 0.0, mask, scale=heads.scale
    )
    return mixed[0].flatten(1)
