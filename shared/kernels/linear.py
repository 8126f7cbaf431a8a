"""Linear layers tuned for many rows: prepacked or 8-bit on a CPU, and plain elsewhere.

The oneDNN operators are private to torch, so they are probed once, and a failure falls back.
"""

import functools
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from loguru import logger
from torch import Tensor

from shared.kernels.fused import kernels_for
from shared.kernels.native.library import has_kernels
from shared.kernels.native.matrix import MANY_ROWS_BLOCK, Matrix
from shared.kernels.sizes import rounded_rows
from shared.runtime.device import Runtime, has_amx

Linear = Callable[[Tensor], Tensor]
Gelu = Literal["exact", "tanh"] | None

_TYPICAL_ROWS = 1024


def _activate(x: Tensor, gelu: Gelu) -> Tensor:
    return F.gelu(x, approximate="tanh" if gelu == "tanh" else "none") if gelu else x


class PlainLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, gelu: Gelu = None) -> None:
        self.weight, self.bias, self.gelu = weight, bias, gelu

    def __call__(self, x: Tensor) -> Tensor:
        return _activate(F.linear(x, self.weight, self.bias), self.gelu)


class PackedLinear:
    """Weights laid out once for oneDNN, with GELU fused into the product."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gelu: Gelu = None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self._bias = bias
        self._after = {None: ("none", ""), "exact": ("gelu", "none"), "tanh": ("gelu", "tanh")}[
            gelu
        ]

    def __call__(self, x: Tensor) -> Tensor:
        name, variant = self._after
        y: Tensor = torch.ops.mkldnn._linear_pointwise(
            x.contiguous(), self._weight, self._bias, name, [], variant
        )
        return y


def in_few_shapes(layer: Linear) -> Linear:
    """Pad the rows to a few counts, each a multiple of an AMX tile's 16.

    oneDNN compiles a kernel for each count, which with AMX takes longer than most products do.
    """

    def padded(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        count = len(rows)
        extra = rounded_rows(count, 16) - count
        y = layer(F.pad(rows, (0, 0, 0, extra)) if extra else rows)
        return y[:count].view(*x.shape[:-1], y.shape[1])

    return padded


class Int8Linear:
    """8-bit weights and activations, scaled block by block, so no row affects another."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gelu: Gelu = None) -> None:
        self._matrix, self._gelu = Matrix((weight, bias), MANY_ROWS_BLOCK), gelu

    def __call__(self, x: Tensor) -> Tensor:
        return _activate(self._matrix(x), self._gelu)


@functools.cache
def packing_works(dtype: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator).to(dtype) for shape in ((8, 64), (64, 64), (64,))
    )
    try:
        expected = PlainLinear(weight.float(), bias.float(), "exact")(x.float())
        error = PackedLinear(weight, bias, "exact")(x) - expected
        if not error.norm() < 0.05 * expected.norm():
            raise ArithmeticError("its result is wrong")
    except Exception as failure:
        logger.warning("Running without prepacked weights in {}: {}", dtype, failure)
        return False
    return True


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype != torch.float16 and packing_works(dtype)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` through oneDNN, which on AMD processors is twice as fast as torch's BLAS."""
    if not can_pack(x.device, x.dtype):
        return F.linear(x, weight)
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return y


def make_linear(weight: Tensor, bias: Tensor | None, runtime: Runtime, gelu: Gelu = None) -> Linear:
    """The fastest layer for this runtime. It takes and gives `runtime.dtype`."""
    weight = runtime.place(weight)
    bias = None if bias is None else runtime.place(bias)
    if runtime.int8 and has_kernels(runtime):
        return Int8Linear(weight, bias, gelu)
    if runtime.host_bound and gelu == "tanh" and bias is not None:
        return lambda x: kernels_for(runtime).linear_gelu(x, weight, bias)
    if can_pack(runtime.device, runtime.dtype):
        layer = PackedLinear(weight, bias, gelu)
        return in_few_shapes(layer) if runtime.dtype == torch.bfloat16 and has_amx() else layer
    return PlainLinear(weight, bias, gelu)
