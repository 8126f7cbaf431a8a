"""8-bit products that are balanced for the sizes of their inputs, as SmoothQuant's are.

A plain `Matrix` guesses a channel's size from its norm's gain. Some of ModernBERT's channels are
thousands of times the others, which no gain shows. Measuring them halves the error of its logits.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from shared.kernels.native.eager import Int8Operators
from shared.kernels.native.matrix import MANY_ROWS_BLOCK, Matrix
from shared.kernels.operators import Affine, Norm

# A channel that is quiet in a small sample may not be elsewhere, so each one's mean square is
# raised by this share of the median channel's.
_FLOOR = 0.5
_TINY = 1e-12  # for a sample that is mostly zeros


class _Calibrated:
    """A matrix that is made from the first rows that it gets."""

    def __init__(self, layer: Affine, norm: Norm | None) -> None:
        self._weights: Affine | Matrix = layer
        self._norm = norm

    def __call__(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if not isinstance(self._weights, Matrix):
            sample = F.layer_norm(x, x.shape[-1:], eps=self._norm.epsilon) if self._norm else x
            squares = sample.square().mean(0)
            sizes = (squares + _FLOOR * squares.median() + _TINY).sqrt()
            self._weights = Matrix.balanced(self._weights, MANY_ROWS_BLOCK, sizes)
        return self._weights(x, *arguments, **options)


class CalibratedOperators(Int8Operators):
    """For layers with LayerNorms. Call each layer on a sample first: that fixes its balance."""

    def product(self, layer: Affine, norm: Norm | None = None) -> Callable[..., Tensor]:
        if norm:
            assert norm.kind == "layer"
            _, layer = self.fold(replace(norm, replaces_stream=False), layer)
        return _Calibrated(layer, norm)
