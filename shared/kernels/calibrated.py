"""8-bit products that are balanced for the sizes of their inputs, as SmoothQuant's are.

A plain `Matrix` guesses a channel's size from its norm's gain. Some of ModernBERT's channels are
thousands of times the others, which no gain shows. Measuring them halves the error of its logits.
"""

from collections.abc import Callable
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from shared.kernels.native.library import Before
from shared.kernels.native.matrix import MANY_ROWS_BLOCK, Matrix
from shared.kernels.operators import Activation, Addition, Affine, Norm, Projection
from shared.kernels.torch_operators import Residual, TorchOperators, activate

# A channel that is quiet in a small sample may not be elsewhere, so each one's mean square is
# raised by this share of the median channel's.
_FLOOR = 0.5
_TINY = 1e-12  # for a sample that is mostly zeros


class _BalancedMatrix(Matrix):
    def __init__(self, layer: Affine, sample: Tensor) -> None:
        squares = sample.square().mean(0)
        sizes = (squares + _FLOOR * squares.median() + _TINY).sqrt()
        # Given as a gain, the sizes set the balance. They are then taken out of the product again.
        super().__init__(layer, MANY_ROWS_BLOCK, (sizes, None))
        _, balance, *_ = self._held
        balance[: self.inputs] /= sizes


class _Calibrated:
    """Gives the matrix, which is made from the first rows, once `prepare` has changed them."""

    def __init__(self, layer: Affine, prepare: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        self._weights: Affine | Matrix = layer
        self._prepare = prepare

    def matrix(self, rows: Tensor) -> Matrix:
        if not isinstance(self._weights, Matrix):
            self._weights = _BalancedMatrix(self._weights, self._prepare(rows))
        return self._weights


class CalibratedOperators(TorchOperators):
    """For layers with LayerNorms. Call each layer on a sample first: that fixes its balance."""

    def projection(
        self, norm: Norm, layer: Affine, activation: Activation | None = None
    ) -> Projection[Residual, Tensor]:
        assert norm.kind == "layer"
        _, folded = self.fold(replace(norm, replaces_stream=False), layer)
        weights = _Calibrated(folded, lambda x: F.layer_norm(x, x.shape[-1:], eps=norm.epsilon))
        normalize = self.norm(norm) if norm.replaces_stream else None

        def project(x: Residual) -> tuple[Residual, Tensor]:
            rows = x.total()
            y = activate(weights.matrix(rows)(rows, Before.LAYER_NORM, norm.epsilon), activation)
            return Residual(normalize(Residual(rows))[0] if normalize else rows), y

        return project

    def addition(self, layer: Affine) -> Addition[Residual, Tensor]:
        weights = _Calibrated(layer)
        return lambda x, y: Residual(weights.matrix(y)(y, onto=x.total()))
