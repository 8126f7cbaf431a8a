"""The 8-bit products, called one at a time, for a layer that needs torch between them.

A recorded `Program` is faster, but holds only what the C has.
"""

from collections.abc import Callable

from torch import Tensor

from shared.kernels.native.library import Before, has_kernels
from shared.kernels.native.matrix import MANY_ROWS_BLOCK, Matrix
from shared.kernels.native.program import NORMS
from shared.kernels.operators import Activation, Addition, Affine, Norm, Projection
from shared.kernels.torch_operators import Residual, TorchOperators, activate
from shared.runtime.device import Runtime


class Int8Operators(TorchOperators):
    def product(self, layer: Affine, norm: Norm | None = None) -> Callable[..., Tensor]:
        """It is called as a `Matrix` is."""
        return Matrix(layer, MANY_ROWS_BLOCK, norm.weights if norm else None)

    def projection(
        self, norm: Norm, layer: Affine, activation: Activation | None = None
    ) -> Projection[Residual, Tensor]:
        matrix = self.product(layer, norm)
        normalize = self.norm(norm) if norm.replaces_stream else None

        def project(x: Residual) -> tuple[Residual, Tensor]:
            stream = Residual(x.total())
            y = activate(matrix(stream.rows, NORMS[norm.kind], norm.epsilon), activation)
            return Residual(normalize(stream)[0]) if normalize else stream, y

        return project

    def addition(self, layer: Affine) -> Addition[Residual, Tensor]:
        matrix = self.product(layer)
        return lambda x, y: Residual(matrix(y, Before.AS_IS, onto=x.total()))


def operators_for(runtime: Runtime) -> TorchOperators:
    """Those of an encoder that is not recorded."""
    in_8_bits = runtime.int8 and has_kernels(runtime)
    return Int8Operators(runtime) if in_8_bits else TorchOperators(runtime)
