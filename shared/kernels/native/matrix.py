"""A linear layer's weights in 8 bits, laid out for the kernels."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from shared.kernels.native.library import Before, MatrixStruct, address, call, library

Affine = tuple[Tensor, Tensor | None]  # a linear layer's weight or a norm's gain, and its bias

_ALIGNMENT = 64  # of memory, in bytes, and of a row's length


def aligned_bytes(size: int) -> Tensor:
    """From NumPy, which asks for huge pages: a step reads these from end to end."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:size])


class Matrix:
    """`block` inputs share a scale. `norm` is the gain and bias of the norm before the layer.

    With `centred`, the mean row is left out of the weights, and kept in `mean_row`.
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
        self.struct = struct = MatrixStruct(self.outputs, self.inputs, block)
        panels = aligned_bytes(library().matrix_bytes(ctypes.byref(struct)))
        balance = torch.empty(self.inputs + -self.inputs % _ALIGNMENT)
        self._held = panels, balance, bias
        struct.panels = address(panels, torch.uint8)
        struct.balance, struct.bias = address(balance), address(bias)
        self.mean_row = torch.empty(self.inputs) if centred else None
        tensors = map(address, (weight, gain, self.mean_row))
        call(library().pack_matrix, ctypes.byref(struct), *tensors)
        if self.mean_row is not None and gain is not None:
            self.mean_row *= gain

    def __call__(self, x: Tensor, before: Before = Before.AS_IS) -> Tensor:
        """Of float32 rows [..., inputs]. In two dimensions they may overlap, and are not copied."""
        rows = x.reshape(-1, self.inputs).float()
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        out = torch.empty(*x.shape[:-1], self.outputs)
        place = ctypes.c_void_p(rows.data_ptr()), ctypes.c_size_t(rows.stride(0))
        call(library().linear, ctypes.byref(self.struct), *place, len(rows), before, address(out))
        return out
