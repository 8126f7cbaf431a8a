"""A step's cross-attention, in which a slot's beams read its keys and values once.

A window is attended to in parts, side by side, so that even one clip keeps a large card busy.
Their size is fixed, so a slot's result does not depend on the slots beside it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shared.kernels.operators import Heads

_PART, _BLOCK = 256, 64  # positions of a program, and of one of its products
_TILE = 16  # the fewest rows, and the least width, that a tensor core multiplies


@triton.jit(do_not_specialize=["entries", "table_stride", "beams"])
def attend_part_kernel(
    queries: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    totals: tl.tensor,
    levels: tl.tensor,
    entries: tl.tensor,
    table_stride: tl.tensor,
    beams: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PART: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Gives a part's mix of values, and the logarithm of its share of the softmax's sum."""
    tiles, head, part = tl.cdiv(beams, TILE), tl.program_id(1), tl.program_id(2)
    slot = (tl.program_id(0) // tiles).to(tl.int64)
    own, dims = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE), tl.arange(0, PADDED)
    asking = (own < beams)[:, None] & (dims < DIM)[None, :]
    rows = (slot * beams + own) * HEADS + head
    query = tl.load(queries + rows[:, None] * DIM + dims[None, :], mask=asking, other=0.0)
    keys = pages + head.to(tl.int64) * entries * DIM
    values = pages + (HEADS + head).to(tl.int64) * entries * DIM

    end = tl.minimum(tl.load(lengths + slot), (part + 1) * PART)
    highest = tl.full([TILE], float("-inf"), tl.float32)
    weight, total = tl.zeros([TILE], tl.float32), tl.zeros([TILE, PADDED], tl.float32)
    for first in range(part * PART, end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        exists = places < end
        named = tl.load(table + slot * table_stride + places, mask=exists, other=0).to(tl.int64)
        offsets = named[:, None] * DIM + dims[None, :]
        inside = exists[:, None] & (dims < DIM)[None, :]
        block = tl.load(keys + offsets, mask=inside, other=0.0)
        scores = tl.dot(query, tl.trans(block), input_precision="ieee") * scale
        scores = tl.where(exists[None, :], scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        shares, kept = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        block = tl.load(values + offsets, mask=inside, other=0.0)
        total = total * kept[:, None] + tl.dot(
            shares.to(block.dtype), block, input_precision="ieee"
        )
        weight, highest = weight * kept + tl.sum(shares, 1), higher
    weight = tl.maximum(weight, 1.0)  # it is less only in a part past the window's end
    rows = rows * tl.num_programs(2) + part
    tl.store(totals + rows[:, None] * DIM + dims[None, :], total / weight[:, None], mask=asking)
    tl.store(levels + rows, highest + tl.log(weight), mask=own < beams)


@triton.jit(do_not_specialize=["parts"])
def join_parts_kernel(
    totals: tl.tensor,
    levels: tl.tensor,
    mixed: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MOST_PARTS: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    numbers = tl.arange(0, MOST_PARTS)
    own, inside = row * parts + numbers, (numbers < parts)[:, None] & (dims < DIM)[None, :]
    level = tl.load(levels + own, mask=numbers < parts, other=float("-inf"))
    shares = tl.exp(level - tl.max(level, 0))
    block = tl.load(totals + own[:, None] * DIM + dims[None, :], mask=inside, other=0.0)
    result = tl.sum(block * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(mixed + row * DIM + dims, result, mask=dims < DIM)


def cross_attention(
    heads: Heads, queries: Tensor, pages: Tensor, table: Tensor, lengths: Tensor
) -> Tensor:
    (slots, beams, _), parts = queries.shape, triton.cdiv(table.shape[1], _PART)
    levels = queries.new_empty(slots * beams * heads.count, parts, dtype=torch.float32)
    totals, mixed = levels.new_empty(*levels.shape, heads.width), queries.new_empty(queries.shape)
    widths = {"DIM": heads.width, "PADDED": max(_TILE, triton.next_power_of_2(heads.width))}
    attend_part_kernel[(slots * triton.cdiv(beams, _TILE), heads.count, parts)](
        queries.contiguous(),
        pages,
        table,
        lengths,
        totals,
        levels,
        entries=pages.shape[2],
        table_stride=table.stride(0),
        beams=beams,
        scale=heads.scale,
        HEADS=heads.count,
        PART=_PART,
        BLOCK=_BLOCK,
        TILE=_TILE,
        num_stages=2,  # more would not fit a T4's shared memory
        **widths,
    )
    most_parts = max(8, triton.next_power_of_2(parts))
    join_parts_kernel[(len(levels),)](
        totals, levels, mixed, parts, MOST_PARTS=most_parts, num_warps=1, **widths
    )
    return mixed
