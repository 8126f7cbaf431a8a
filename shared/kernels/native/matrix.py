"""A linear layer's weights in 8 bits, laid out for the kernels."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from shared.kernels.native.library import (
    Before,
    Buffer,
    CallStruct,
    InputsStruct,
    MatrixStruct,
    address,
    call,
    library,
)
from shared.kernels.operators import Affine

# With many rows the arithmetic is the limit, and each block of inputs adds some to it.
MANY_ROWS_BLOCK = 256

_ALIGNMENT = 64  # of memory, in bytes, and of a row's length


def aligned_bytes(size: int) -> Tensor:
    """From NumPy, which asks for huge pages: a step reads these from end to end."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:size])


class Matrix:
    """`block` inputs share a scale. `norm` is the gain and bias of the norm before the layer.

    With `centred`, the mean row is applied apart, in float32. That leaves less to round in an
    output matrix, whose logits share a large level on which a repetition penalty depends.
    """

    def __init__(
        self, layer: Affine, block: int, norm: Affine | None = None, *, centred: bool = False
    ) -> None:
        weight, (gain, shift) = layer[0].float().contiguous(), norm or (None, None)
        self.outputs, self.inputs = weight.shape
        bias = torch.zeros(self.outputs) if layer[1] is None else layer[1].float().clone()
        if shift is not None:
            bias.addmv_(weight, shift)
        gain = None if gain is None else gain.contiguous()
        self._struct = struct = MatrixStruct(self.outputs, self.inputs, block)
        panels = aligned_bytes(library().matrix_bytes(ctypes.byref(struct)))
        balance = torch.empty(self.inputs + -self.inputs % _ALIGNMENT)
        mean_row = torch.empty(self.inputs) if centred else None
        self._held, self.pointer = (panels, balance, bias, mean_row), ctypes.addressof(struct)
        struct.panels = address(panels, torch.uint8)
        struct.balance, struct.bias, struct.mean_row = map(address, (balance, bias, mean_row))
        call(library().pack_matrix, ctypes.byref(struct), address(weight), address(gain))
        if mean_row is not None and gain is not None:
            mean_row *= gain

    @classmethod
    def balanced(cls, layer: Affine, block: int, sizes: Tensor) -> "Matrix":
        """For inputs whose channels have these sizes."""
        # Given as a gain, the sizes set the balance. They are then taken out of the product again.
        matrix = cls(layer, block, (sizes, None))
        matrix._held[1][: matrix.inputs] /= sizes
        return matrix

    def __call__(
        self,
        x: Tensor,
        before: Before = Before.AS_IS,
        epsilon: float = 0,
        *,
        in_blocks: bool = True,
        onto: Tensor | None = None,
    ) -> Tensor:
        """Of float32 rows [..., inputs]. In two dimensions they may overlap, and are not copied.

        With `onto`, the result is added to that.
        """
        rows = x.reshape(-1, self.inputs).float()
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        out = torch.empty(*x.shape[:-1], self.outputs) if onto is None else onto
        product = CallStruct(
            target=Buffer.OUTPUT, before=before, epsilon=epsilon, matrix=self.pointer
        )
        product.adds = onto is not None
        inputs = InputsStruct(
            (rows.data_ptr(), address(out)), (rows.stride(0), self.outputs), len(rows), in_blocks
        )
        if len(rows):
            call(library().replay, ctypes.byref(product), 1, ctypes.byref(inputs))
        return out
