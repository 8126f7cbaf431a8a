"""A step's self-attention, with the norm and rotation before it and the write to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shared.kernels.operators import Heads

_BLOCK_VALUES = 8192  # of keys, that a program holds at a time


@triton.jit
def _query_or_key(
    qkv: tl.tensor,
    head: tl.tensor,
    gains: tl.tensor,
    rotary: tl.tensor,
    position: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    dims = tl.arange(0, PADDED)
    real = dims < DIM
    own = tl.load(qkv + head * DIM + dims, mask=real, other=0.0).to(tl.float32)
    if rotary is not None:
        partner = tl.load(qkv + head * DIM + (dims ^ 1), mask=real, other=0.0).to(tl.float32)
    if gains is not None:
        spread = tl.sqrt(tl.sum(own * own, 0) / DIM + epsilon)
        own *= tl.load(gains + head * DIM + dims, mask=real, other=0.0) / spread
        if rotary is not None:
            partner *= tl.load(gains + head * DIM + (dims ^ 1), mask=real, other=0.0) / spread
    if rotary is not None:
        pair = rotary + position * DIM + dims // 2 * 2
        cosine, sine = tl.load(pair, mask=real, other=0.0), tl.load(pair + 1, mask=real, other=0.0)
        own = own * cosine + tl.where(dims % 2 == 0, -partner, partner) * sine
    return own


@triton.jit(do_not_specialize=["entries", "table_stride"])
def paged_attention_kernel(
    qkv: tl.tensor,
    gains: tl.tensor,
    rotary: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    mixed: tl.tensor,
    entries: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    kv_head, position = head // (HEADS // KV_HEADS), tl.load(positions + row)
    dims = tl.arange(0, PADDED)
    real = dims < DIM
    qkv += row * (HEADS + 2 * KV_HEADS) * DIM
    table += row * table_stride
    keys = pages + kv_head.to(tl.int64) * entries * DIM
    values = pages + (KV_HEADS + kv_head).to(tl.int64) * entries * DIM

    query = scale * _query_or_key(qkv, head, gains, rotary, position, epsilon, DIM, PADDED)
    key = _query_or_key(qkv, HEADS + kv_head, gains, rotary, position, epsilon, DIM, PADDED)
    value = tl.load(qkv + (HEADS + KV_HEADS + kv_head) * DIM + dims, mask=real, other=0.0)
    key = key.to(value.dtype)
    newest = tl.load(table + position).to(tl.int64) * DIM + dims
    if head % (HEADS // KV_HEADS) == 0:
        tl.store(keys + newest, key, mask=real)
        tl.store(values + newest, value, mask=real)

    # An online softmax. It opens with the newest position, which another program may still write.
    highest = tl.sum(query * key.to(tl.float32), 0)
    weight, total = tl.full([], 1.0, tl.float32), value.to(tl.float32)
    for first in range(0, position, BLOCK):
        places = first + tl.arange(0, BLOCK)
        exists = places < position
        rows = tl.load(table + places, mask=exists, other=0).to(tl.int64) * DIM
        offsets, inside = rows[:, None] + dims[None, :], exists[:, None] & real[None, :]
        block = tl.load(keys + offsets, mask=inside, other=0.0).to(tl.float32)
        scores = tl.where(exists, tl.sum(block * query[None, :], 1), float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 0))
        shares, kept = tl.exp(scores - higher), tl.exp(highest - higher)
        block = tl.load(values + offsets, mask=inside, other=0.0).to(tl.float32)
        total = total * kept + tl.sum(block * shares[:, None], 0)
        weight, highest = weight * kept + tl.sum(shares, 0), higher
    tl.store(mixed + (row * HEADS + head) * DIM + dims, total / weight, mask=real)


def paged_attention(
    heads: Heads,
    qkv: Tensor,
    rotary: Tensor | None,
    pages: Tensor,
    table: Tensor,
    positions: Tensor,
) -> Tensor:
    mixed = qkv.new_empty(len(qkv), heads.count * heads.width)
    padded = triton.next_power_of_2(heads.width)
    paged_attention_kernel[(len(qkv), heads.count)](
        qkv.contiguous(),
        heads.qk_norm,
        torch.view_as_real(rotary) if heads.rotary and rotary is not None else None,
        pages,
        table,
        positions,
        mixed,
        entries=pages.shape[2],
        table_stride=table.stride(0),
        scale=heads.scale,
        epsilon=heads.epsilon,
        HEADS=heads.count,
        KV_HEADS=heads.kv_count,
        DIM=heads.width,
        PADDED=padded,
        BLOCK=min(128, _BLOCK_VALUES // padded),
    )
    return mixed
