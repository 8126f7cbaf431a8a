"""The operators in torch: the reference, and what a GPU or another precision than 8 bits runs.

By default the residual stream and the norms stay in float32 at every precision. Rounding them is
what costs GPT-2 its accuracy in bfloat16, since its stream reaches the hundreds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels.linear import make_linear
from shared.kernels.operators import Activation, Addition, Affine, Norm, Projection
from shared.runtime.device import Runtime

Normalize = Callable[[Tensor], Tensor]


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """Fewer passes over `x` than `F.rms_norm` takes on a CPU."""
    if x.is_cuda:
        return F.rms_norm(x, x.shape[-1:], eps=epsilon).mul_(gain)
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
    return (x * squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()).mul_(gain)


@dataclass(frozen=True)
class TorchOperators:
    runtime: Runtime
    stream_dtype: torch.dtype = torch.float32

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    def norm(self, norm: Norm) -> Normalize:
        gain, shift = norm.weights
        gain, epsilon = gain.to(self.device, self.stream_dtype), norm.epsilon
        if norm.kind == "rms":
            return lambda x: rms_norm(x, gain, epsilon)
        bias = None if shift is None else shift.to(gain)
        return lambda x: F.layer_norm(x, gain.shape, gain, bias, epsilon)

    def fold(self, norm: Norm, layer: Affine) -> tuple[Normalize, Affine]:
        """A LayerNorm's gain and bias go into the layer after it, which leaves less to round."""
        if norm.kind == "rms" or norm.replaces_stream:
            return self.norm(norm), layer
        (weight, bias), (gain, shift), epsilon = layer, norm.weights, norm.epsilon
        if shift is not None:
            bias = weight @ shift if bias is None else weight @ shift + bias
        return lambda x: F.layer_norm(x, x.shape[-1:], eps=epsilon), (weight * gain, bias)

    def projection(
        self, norm: Norm, layer: Affine, activation: Activation | None = None
    ) -> Projection[Tensor]:
        normalize, folded = self.fold(norm, layer)
        linear = make_linear(*folded, self.runtime, None if activation == "swiglu" else activation)

        def project(x: Tensor) -> tuple[Tensor, Tensor]:
            normed = normalize(x)
            y = linear(normed.to(self.runtime.dtype))
            if activation == "swiglu":
                gate, value = y.chunk(2, -1)
                y = F.silu(gate).mul_(value)
            return normed if norm.replaces_stream else x, y

        return project

    def addition(self, layer: Affine) -> Addition[Tensor]:
        linear = make_linear(*layer, self.runtime)
        return lambda x, y: x.add_(linear(y))
