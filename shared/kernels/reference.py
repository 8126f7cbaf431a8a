"""In plain torch, the operators that a GPU fuses. Each fused one is held to these, or replaced.

`pages` is one layer's part of the paged KV cache: [keys and values, kv_heads, entries, head_dim].
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels.operators import Heads, Norm, Packing

QUERY_BLOCK = 128
_MANY_SEQUENCES = 16  # of one length: enough to repay compiling oneDNN's kernels for their shape
_GATHERED_ENTRIES = 65_536  # copied out of the pages at a time


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """Fewer passes over `x` than `F.rms_norm` takes on a CPU."""
    if x.is_cuda:
        return F.rms_norm(x, x.shape[-1:], eps=epsilon).mul_(gain)
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
    return (x * squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()).mul_(gain)


def add_norm(
    stream: Tensor, pending: Tensor | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Add to the float32 `stream`, which may be overwritten. Gives it, and its norm in `dtype`."""
    if pending is not None:
        stream.add_(pending)
    gain, bias = norm.weights
    if norm.kind == "rms":
        normed = rms_norm(stream, gain, norm.epsilon)
    else:
        normed = F.layer_norm(stream, gain.shape, gain, bias, norm.epsilon)
    return normed if norm.replaces_stream else stream, normed.to(dtype)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With GELU in its tanh form."""
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def split_qkv(heads: Heads, qkv: Tensor, rotary: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values [..., heads, head_dim], with the first two normed and rotated."""
    counts = [heads.count + heads.kv_count, heads.kv_count]
    qk, value = qkv.unflatten(-1, (-1, heads.width)).split(counts, -2)
    if heads.qk_norm is not None:
        qk = rms_norm(qk.float(), heads.qk_norm, heads.epsilon)
    if heads.rotary and rotary is not None:
        pairs = torch.view_as_complex(qk.float().unflatten(-1, (-1, 2)))
        qk = torch.view_as_real(pairs * rotary).flatten(-2)
    query, key = qk.to(value.dtype).split([heads.count, heads.kv_count], -2)
    return query, key, value


def packed_attention(
    heads: Heads,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    packings: tuple[Packing, Packing],
    causal: bool,
) -> Tensor:
    """On [rows, heads, head_dim]. `packings` is the queries', and then the keys'.

    If `causal`, a sequence's queries are its last positions. Neighbours of one length share a call.
    A window is for a sequence that attends to itself, in both directions.
    """
    mixed, row, place = query.new_empty(query.shape), 0, 0
    for shape, run in itertools.groupby(zip(*(one.lengths for one in packings), strict=True)):
        count = len(list(run))
        rows, places = slice(row, row + count * shape[0]), slice(place, place + count * shape[1])
        row, place = rows.stop, places.stop
        if shape[0]:
            parts = mixed[rows], query[rows], keys[places], values[places]
            out, *inputs = (part.unflatten(0, (count, -1)).transpose(1, 2) for part in parts)
            if heads.window is not None and shape[0] > heads.window + 1:
                out.copy_(_attend_locally(heads.scale, heads.window, *inputs))
            else:
                out.copy_((_attend_causally if causal else _attend)(heads.scale, *inputs))
    return mixed.flatten(1)


def _attend_locally(
    scale: float, window: int, query: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """A block of queries meets only the keys near it, so time and memory are linear in length."""
    positions, blocks = torch.arange(query.shape[2], device=query.device), []
    for start in range(0, len(positions), QUERY_BLOCK):
        end = start + QUERY_BLOCK
        own, near = slice(start, end), slice(max(start - window, 0), end + window)
        mask = (positions[own, None] - positions[near]).abs() <= window
        parts = query[:, :, own], keys[:, :, near], values[:, :, near]
        blocks.append(F.scaled_dot_product_attention(*parts, mask, scale=scale))
    return torch.cat(blocks, 2)


def _attend(scale: float, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16 and len(query) >= _MANY_SEQUENCES:
        # On short sequences, batched products are twice as fast as the fused kernel.
        scores = query.contiguous() @ keys.contiguous().mT
        return (scores if scale == 1 else scores * scale).softmax(-1) @ values.contiguous()
    return F.scaled_dot_product_attention(query, keys, values, scale=scale)


def _attend_causally(scale: float, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    groups, earlier = query.shape[1] // keys.shape[1], keys.shape[2] - query.shape[2]
    grouped_bfloat16 = groups > 1 and query.dtype == torch.bfloat16
    if query.is_cpu and (grouped_bfloat16 or earlier > query.shape[2]):
        return _attend_in_blocks(scale, query, keys, values)
    if groups > 1:
        keys, values = keys.repeat_interleave(groups, 1), values.repeat_interleave(groups, 1)
    # Blank queries stand for the earlier positions, since the fast kernels take only a square.
    padded = F.pad(query, (0, 0, earlier, 0)) if earlier else query
    mixed = F.scaled_dot_product_attention(padded, keys, values, is_causal=True, scale=scale)
    return mixed[:, :, earlier:]


def _attend_in_blocks(scale: float, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """For a CPU, where SDPA gains nothing from bfloat16, and would pay for a long prefix again."""
    grouped = query.unflatten(1, (keys.shape[1], -1)).transpose(2, 3)
    future = query.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf).triu_(1)[:, None]
    end, blocks = keys.shape[2] - query.shape[2], []
    for block in grouped.split(QUERY_BLOCK, 2):
        count = block.shape[2]
        end += count
        scores = (block.flatten(2, 3) @ keys[:, :, :end].mT).mul_(scale)
        scores.unflatten(2, (count, -1))[..., -count:] += future[:count, :, :count]
        blocks.append((scores.softmax(-1) @ values[:, :, :end]).view(block.shape).transpose(2, 3))
    return torch.cat(blocks, 3).flatten(1, 2)


def attend_together(
    scale: float, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None
) -> Tensor:
    """From [slots, beams, heads, head_dim], on keys [slots, kv_heads, positions, head_dim].

    The beams, and the heads that share a key head, stand where several queries would.
    """
    grouped = query.unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(grouped.flatten(2, 3), keys, values, mask, scale=scale)
    return mixed.reshape(grouped.shape).transpose(1, 2).flatten(2)


def cross_attention(
    heads: Heads, queries: Tensor, pages: Tensor, table: Tensor, lengths: Tensor
) -> Tensor:
    """Each slot's `queries` [slots, beams, width] attend to the first `lengths` of its entries.

    `table` [slots, positions] names those.
    """
    known = torch.arange(table.shape[1], device=table.device) < lengths[:, None]
    # A masked entry is still multiplied, so it must not be another sequence's, which may be NaN.
    entries, size = torch.where(known, table, table[:, :1]), _GATHERED_ENTRIES // table.shape[1] + 1
    parts = (part.split(size) for part in (queries.unflatten(2, (heads.count, -1)), entries, known))
    mixed = []
    for query, own, mask in zip(*parts, strict=True):
        keys, values = pages[:, :, own].transpose(1, 2)
        mixed.append(attend_together(heads.scale, query, keys, values, mask[:, None, None]))
    return torch.cat(mixed) if len(mixed) > 1 else mixed[0]


def paged_attention(
    heads: Heads,
    qkv: Tensor,
    rotary: Tensor | None,
    pages: Tensor,
    table: Tensor,
    positions: Tensor,
) -> Tensor:
    """Store each row's newest key and value, and attend to its past and to them.

    `qkv` is [rows, width], and `table` [rows, positions] names the entry of each position.
    """
    query, key, value = split_qkv(heads, qkv, None if rotary is None else rotary[positions])
    newest = table.gather(1, positions[:, None].long())[:, 0]
    pages[:, :, newest] = torch.stack([key, value]).transpose(1, 2)
    return cross_attention(heads, query.flatten(1)[:, None], pages, table, positions + 1)[:, 0]
