"""Linear layers tuned for many rows: prepacked or 8-bit on a CPU, and plain elsewhere.

The oneDNN operators are private to torch, so each is probed once, and a failure falls back.
"""

import functools
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from loguru import logger
from torch import Tensor

from shared.runtime.device import Runtime

Linear = Callable[[Tensor], Tensor]
Gelu = Literal["exact", "tanh"] | None

_TYPICAL_ROWS = 1024
_ROTATION_WIDTH = 64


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


@functools.cache
def hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < _ROTATION_WIDTH:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / _ROTATION_WIDTH**0.5


def _rotate(rows: Tensor) -> Tensor:
    """Spread each outlier channel over its block, so that it no longer sets the row's scale."""
    if rows.shape[-1] % _ROTATION_WIDTH:
        return rows
    return product(rows.reshape(-1, _ROTATION_WIDTH), hadamard()).view(rows.shape)


def _row_scales(rows: Tensor, largest: int) -> Tensor:
    peak = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    return peak.clamp_min_(1e-12).div_(largest)


class Int8Linear:
    """8-bit weights and activations with one scale a row, so no row affects another."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gelu: Gelu = None) -> None:
        weight = _rotate(weight)
        scales = _row_scales(weight, _largest_weight())
        self._weight = _pack_int8((weight / scales).round_())
        self._scales = scales.flatten()
        self._bias = torch.zeros(len(weight)) if bias is None else bias
        self._gelu = gelu

    def __call__(self, x: Tensor) -> Tensor:
        rows = _rotate(x.reshape(-1, x.shape[-1]))
        scales = _row_scales(rows, 127)
        # Unsigned, since oneDNN has no fast kernel for signed input. The half rounds to nearest.
        codes = (rows * scales.reciprocal()).add_(128.5).to(torch.uint8)
        y = _multiply_int8(codes, self._weight, self._scales)
        torch.addcmul(self._bias, y, scales, out=y)
        return _activate(y, self._gelu).view(*x.shape[:-1], -1)


def _pack_int8(codes: Tensor) -> Tensor:
    shape = [_TYPICAL_ROWS, codes.shape[1]]
    packed: Tensor = torch.ops.onednn.qlinear_prepack(codes.to(torch.int8).contiguous(), shape)
    return packed


def _multiply_int8(codes: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    zeros = torch.zeros(len(scales), dtype=torch.int64)
    y: Tensor = torch.ops.onednn.qlinear_pointwise(
        codes, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return y


@functools.cache
def _largest_weight() -> int:
    """Without VNNI, pairs of products are summed in 16 bits, which full weights overflow."""
    codes = torch.full((64, 64), 255, dtype=torch.uint8)
    sums = _multiply_int8(codes, _pack_int8(torch.full((64, 64), 127)), torch.ones(64))
    return 127 if bool((sums == 64 * 127 * 127).all()) else 63


@functools.cache
def kernel_works(kind: type[PackedLinear] | type[Int8Linear], dtype: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator).to(dtype) for shape in ((8, 64), (64, 64), (64,))
    )
    try:
        expected = PlainLinear(weight.float(), bias.float(), "exact")(x.float())
        error = kind(weight, bias, "exact")(x) - expected
        if not error.norm() < 0.05 * expected.norm():
            raise ArithmeticError("its result is wrong")
    except Exception as failure:
        logger.warning("Running without {} in {}: {}", kind.__name__, dtype, failure)
        return False
    return True


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype != torch.float16 and kernel_works(PackedLinear, dtype)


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
    if runtime.int8 and kernel_works(Int8Linear, runtime.dtype):
        return Int8Linear(weight, bias, gelu)
    if can_pack(runtime.device, runtime.dtype):
        return PackedLinear(weight, bias, gelu)
    return PlainLinear(weight, bias, gelu)
