"""A decoder's attention in torch. Queries, keys and values are [rows, tokens, heads, width]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels.operators import Heads
from shared.kernels.torch_operators import rms_norm

QUERY_BLOCK = 128


def split_qkv(heads: Heads, qkv: Tensor, rotary: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, with any norm and rotation applied to the first two."""
    counts = [heads.count + heads.kv_count, heads.kv_count]
    qk, value = qkv.unflatten(2, (-1, heads.width)).split(counts, 2)
    if heads.qk_norm is not None:
        qk = rms_norm(qk.float(), heads.qk_norm, heads.epsilon)
    if heads.rotary and rotary is not None:
        pairs = torch.view_as_complex(qk.float().unflatten(3, (-1, 2)))
        qk = torch.view_as_real(pairs * rotary).flatten(3)
    query, key = qk.to(value.dtype).split([heads.count, heads.kv_count], 2)
    return query, key, value


@dataclass(frozen=True)
class CrossAttention:
    cache: Tensor  # [2 * layers, slots, heads, encoder positions, head_dim]
    mask: Tensor | None = None  # hides the padding after a short window
    watch: Callable[[int, Tensor, Tensor], None] | None = None  # sees a layer's queries and keys

    def __call__(self, heads: Heads, queries: Tensor) -> Tensor:
        """A slot's beams attend as one row of several queries, so they share its keys."""
        keys, values = self.cache[2 * heads.layer], self.cache[2 * heads.layer + 1]
        query = queries.unflatten(2, (heads.count, -1)).transpose(1, 2)
        if self.watch:
            self.watch(heads.layer, query, keys)
        mixed = F.scaled_dot_product_attention(query, keys, values, self.mask, scale=heads.scale)
        return mixed.transpose(1, 2).flatten(2)


def causal_attention(query: Tensor, cache: Tensor, scale: float) -> Tensor:
    """For the last positions of one layer's `cache` [2, rows, kv_heads, positions, head_dim]."""
    groups = query.shape[2] // cache.shape[2]
    if groups > 1 and not query.is_cuda and query.dtype == torch.bfloat16:
        return _attend_in_blocks(query, cache, scale)
    # Blank queries stand for the earlier positions, since the fast kernels take only a square.
    earlier = cache.shape[3] - query.shape[1]
    padded = F.pad(query, (0, 0, 0, 0, earlier, 0)) if earlier else query
    keys, values = cache.repeat_interleave(groups, 2) if groups > 1 else cache
    mixed = F.scaled_dot_product_attention(
        padded.transpose(1, 2), keys, values, is_causal=True, scale=scale
    )
    return mixed[:, :, earlier:].transpose(1, 2).flatten(2)


def _attend_in_blocks(query: Tensor, cache: Tensor, scale: float) -> Tensor:
    """On a CPU, SDPA gains nothing from bfloat16, and plain products take half its time."""
    keys, values = cache
    grouped = query.unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
    future = query.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf).triu_(1)[:, None]
    end, blocks = keys.shape[2] - query.shape[1], []
    for block in grouped.split(QUERY_BLOCK, 2):
        count = block.shape[2]
        end += count
        scores = (block.flatten(2, 3) @ keys[:, :, :end].mT).mul_(scale)
        scores.unflatten(2, (count, -1))[..., -count:] += future[:count, :, :count]
        blocks.append((scores.softmax(-1) @ values[:, :, :end]).view(block.shape).transpose(1, 2))
    return torch.cat(blocks, 1).flatten(2)


class CachedAttention:
    """One step's attention on a cache [2 * layers, slots, kv_heads, positions, beams, head_dim].

    A slot's beams write side by side. `ancestry` [slots, beams, positions] names the beam that
    holds each position of each beam's past, and becomes a mask, so reordering copies no keys.
    """

    def __init__(self, cache: Tensor, ancestry: Tensor, positions: Tensor, groups: int) -> None:
        slots, beams, length = ancestry.shape
        self._cache, self._positions = cache, positions
        self._slots = torch.arange(slots, device=cache.device)
        hidden = torch.arange(length, device=cache.device) > positions[:, None, None]
        if beams > 1:
            others = ancestry[..., None] != torch.arange(beams, device=cache.device)
            hidden = (hidden[..., None] | others).flatten(2).repeat_interleave(groups, 1)
        self._mask = cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        keys, values = self._cache[2 * layer], self._cache[2 * layer + 1]
        keys[self._slots, :, self._positions] = key.transpose(1, 2)
        values[self._slots, :, self._positions] = value.transpose(1, 2)
        # The beams, and the heads that share a key head, stand where several queries would.
        grouped = query.unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(
            grouped.flatten(2, 3), keys.flatten(2, 3), values.flatten(2, 3), self._mask, scale=scale
        )
        return mixed.reshape(grouped.shape).transpose(1, 2).flatten(2)
