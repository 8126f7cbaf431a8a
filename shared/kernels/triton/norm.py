"""A residual addition, the norm after it and the cast after that, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shared.kernels.operators import Norm


@triton.jit
def add_norm_kernel(
    stream: tl.tensor,
    pending: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CENTRES: tl.constexpr,
    REPLACES: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    real = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(stream + row, mask=real, other=0.0)
    if pending is not None:
        total += tl.load(pending + row, mask=real, other=0.0).to(tl.float32)
    result = total
    if CENTRES:
        result = tl.where(real, total - tl.sum(total, 0) / WIDTH, 0.0)
    spread = tl.sqrt(tl.sum(result * result, 0) / WIDTH + epsilon)
    result = result / spread * tl.load(gain + columns, mask=real, other=0.0)
    if bias is not None:
        result += tl.load(bias + columns, mask=real, other=0.0)
    tl.store(normed + row, result, mask=real)
    if REPLACES:
        tl.store(stream + row, result, mask=real)
    elif pending is not None:
        tl.store(stream + row, total, mask=real)


def add_norm(
    stream: Tensor, pending: Tensor | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    stream, width = stream.contiguous(), stream.shape[-1]
    normed, padded = torch.empty_like(stream, dtype=dtype), triton.next_power_of_2(width)
    add_norm_kernel[(stream.numel() // width,)](
        stream,
        None if pending is None else pending.contiguous(),
        *norm.weights,
        normed,
        norm.epsilon,
        WIDTH=width,
        PADDED=padded,
        CENTRES=norm.kind == "layer",
        REPLACES=norm.replaces_stream,
        num_warps=8 if padded > 2048 else 4,
    )
    return stream, normed
