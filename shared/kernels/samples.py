"""Small random arguments for each fused operator, of the widths and types of a real call's.

Their lengths straddle the kernels' blocks, where mistakes hide.
"""

from typing import Any

import torch
from torch import Tensor

from shared.kernels.operators import Heads, Norm, Packing, starts_of

Arguments = tuple[Any, ...]

_POSITIONS, _WINDOWS = (0, 5, 128, 200), (1, 300, 70)
_QUERIES, _EARLIER = (3, 3, 0, 70, 1), (0, 0, 0, 9, 140)


def _random(like: Tensor, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(like)


def _queries(like: Tensor, heads: Heads, *shape: int) -> Tensor:
    """Scaled so that attention is neither flat nor on one key alone."""
    return _random(like, *shape) / (heads.scale * heads.width**0.5) ** 0.5


def _pages_and_table(like: Tensor, heads: Heads, rows: int, length: int) -> tuple[Tensor, Tensor]:
    order = torch.randperm(rows * length, generator=torch.Generator().manual_seed(0))
    pages = _queries(like, heads, 2, heads.kv_count, rows * length, heads.width)
    return pages, order.view(rows, length).to(like.device, torch.int32)


def add_norm(stream: Tensor, pending: Tensor | None, norm: Norm, dtype: torch.dtype) -> Arguments:
    width = stream.shape[-1]
    added = None if pending is None else _random(pending, 1, 3, width)[0]
    return _random(stream, 3, width) + 1, added, norm, dtype


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Arguments:
    return _random(x, 3, x.shape[-1]), weight, bias


def packed_attention(
    heads: Heads, query: Tensor, keys: Tensor, values: Tensor, packings: object, causal: bool
) -> Arguments:
    def packing(lengths: list[int]) -> Packing:
        starts = torch.from_numpy(starts_of(lengths)).to(query.device)
        return Packing(lengths, starts, max(lengths))

    asking = [*_QUERIES]
    known = [count + earlier for count, earlier in zip(_QUERIES, _EARLIER, strict=True)]
    if heads.window is not None:  # the shortest that it cuts, and one that it cuts on both sides
        asking = known = [*_QUERIES, heads.window + 2, 2 * heads.window + 75]
    cache = _queries(keys, heads, 2, keys.shape[1], sum(known), heads.width).transpose(1, 2)
    query = _queries(query, heads, sum(asking), heads.count, heads.width)
    return heads, query, *cache, (packing(asking), packing(known)), causal


def paged_attention(
    heads: Heads, qkv: Tensor, rotary: Tensor | None, *_: Tensor, at: tuple[int, ...] = _POSITIONS
) -> Arguments:
    positions = torch.tensor(at, dtype=torch.int32, device=qkv.device)
    if rotary is not None:
        positions.clamp_max_(len(rotary) - 1)
    pages, table = _pages_and_table(qkv, heads, len(at), max(at) + 1)
    return heads, _queries(qkv, heads, len(at), qkv.shape[1]), rotary, pages, table, positions


def cross_attention(
    heads: Heads, queries: Tensor, *_: Tensor, windows: tuple[int, ...] = _WINDOWS
) -> Arguments:
    lengths = torch.tensor(windows, dtype=torch.int32, device=queries.device)
    pages, table = _pages_and_table(queries, heads, len(windows), max(windows))
    return heads, _queries(queries, heads, len(windows), *queries.shape[1:]), pages, table, lengths
