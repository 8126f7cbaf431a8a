"""The operators in torch: the reference, and what a GPU or another precision than 8 bits runs.

The residual stream and the norms stay in float32 at every precision. Rounding them is what costs
GPT-2 its accuracy in bfloat16, since its stream reaches the hundreds.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels import reference
from shared.kernels.fused import kernels_for
from shared.kernels.linear import make_linear
from shared.kernels.operators import Activation, Addition, Affine, Norm, Projection
from shared.runtime.device import Runtime


class Residual(NamedTuple):
    """The residual stream. The next norm makes the last addition, as it reads both anyway."""

    rows: Tensor
    pending: Tensor | None = None

    def total(self) -> Tensor:
        return self.rows if self.pending is None else self.rows.add_(self.pending)

    def select(self, places: Tensor) -> "Residual":
        pending = None if self.pending is None else self.pending.index_select(0, places)
        return Residual(self.rows.index_select(0, places), pending)


Normalize = Callable[[Residual], tuple[Tensor, Tensor]]  # to the stream, and its norm


def activate(y: Tensor, activation: Activation | None) -> Tensor:
    """It may overwrite `y`."""
    if activation in ("swiglu", "geglu"):
        gate, value = y.chunk(2, -1)
        return (F.silu if activation == "swiglu" else F.gelu)(gate).mul_(value)
    if activation in ("exact", "tanh"):
        return F.gelu(y, approximate="tanh" if activation == "tanh" else "none")
    if activation in ("relu", "silu"):
        return (F.relu if activation == "relu" else F.silu)(y, inplace=True)
    return F.glu(y) if activation == "glu" else y


class TorchOperators:
    """Without `fuses`, a GPU gets plain torch too, which torch.compile can follow."""

    def __init__(self, runtime: Runtime, *, fuses: bool = True) -> None:
        self.runtime, self.device = runtime, runtime.device
        self.kernels = kernels_for(runtime) if fuses else reference

    def norm(self, norm: Norm, dtype: torch.dtype | None = None) -> Normalize:
        """It gives the runtime's precision, unless `dtype` names another."""
        gain, bias = norm.weights
        if bias is None and norm.kind == "layer":
            bias = torch.zeros_like(gain)
        placed = gain.to(self.device), None if bias is None else bias.to(self.device)
        norm, dtype = replace(norm, weights=placed), dtype or self.runtime.dtype
        return lambda x: self.kernels.add_norm(*x, norm, dtype)

    def fold(self, norm: Norm, layer: Affine) -> tuple[Norm, Affine]:
        """A LayerNorm's gain and bias go into the layer after it, which leaves less to round."""
        if norm.kind == "rms" or norm.replaces_stream:
            return norm, layer
        (weight, bias), (gain, shift) = layer, norm.weights
        if shift is not None:
            bias = weight @ shift if bias is None else weight @ shift + bias
        return replace(norm, weights=(torch.ones_like(gain), None)), (weight * gain, bias)

    def projection(
        self, norm: Norm, layer: Affine, activation: Activation | None = None
    ) -> Projection[Residual, Tensor]:
        norm, folded = self.fold(norm, layer)
        normalize = self.norm(norm)
        gelu = activation if activation == "exact" or activation == "tanh" else None
        linear = make_linear(*folded, self.runtime, gelu)

        def project(x: Residual) -> tuple[Residual, Tensor]:
            rows, normed = normalize(x)
            return Residual(rows), activate(linear(normed), None if gelu else activation)

        return project

    def addition(self, layer: Affine) -> Addition[Residual, Tensor]:
        linear = make_linear(*layer, self.runtime)
        return lambda x, y: Residual(x.total(), linear(y))
