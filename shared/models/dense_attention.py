"""A step's attention on a CPU's dense cache, in torch. Queries are [slots, beams, width]."""

import torch
from torch import Tensor

from shared.kernels.operators import Heads
from shared.kernels.reference import attend_together, split_qkv


def dense_cross_attention(cache: Tensor, heads: Heads, queries: Tensor) -> Tensor:
    """`cache` is [2 * layers, slots, heads, encoder positions, head_dim]."""
    keys, values = cache[2 * heads.layer], cache[2 * heads.layer + 1]
    return attend_together(heads.scale, queries.unflatten(2, (heads.count, -1)), keys, values)


class DenseAttention:
    """On a cache [2 * layers, slots, kv_heads, positions, beams, head_dim].

    A slot's beams write side by side. `ancestry` [slots, beams, positions] names the beam that
    holds each position of each beam's past, and becomes a mask, so reordering copies no keys.
    """

    def __init__(
        self, cache: Tensor, ancestry: Tensor, positions: Tensor, rotary: Tensor | None, groups: int
    ) -> None:
        slots, beams, length = ancestry.shape
        self._cache, self._positions, self._slots = cache, positions, torch.arange(slots)
        self._rotary = None if rotary is None else rotary[positions][:, None]
        hidden = torch.arange(length) > positions[:, None, None]
        if beams > 1:
            others = ancestry[..., None] != torch.arange(beams)
            hidden = (hidden[..., None] | others).flatten(2).repeat_interleave(groups, 1)
        self._mask = cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None]

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        query, key, value = split_qkv(heads, qkv, self._rotary)
        keys, values = self._cache[2 * heads.layer], self._cache[2 * heads.layer + 1]
        keys[self._slots, :, self._positions] = key.transpose(1, 2)
        values[self._slots, :, self._positions] = value.transpose(1, 2)
        stored = keys.flatten(2, 3), values.flatten(2, 3)
        return attend_together(heads.scale, query, *stored, self._mask)
