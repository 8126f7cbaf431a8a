"""One layer of Whisper's encoder, or of a BERT, in a single call."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from shared.kernels.native.library import EncoderLayerStruct, address, call, library
from shared.kernels.native.matrix import Affine, Matrix

# With many rows the arithmetic is the limit, and each block of inputs adds some to it.
MANY_ROWS_BLOCK = 256


def _gain_and_bias(gain: Tensor, bias: Tensor | None) -> Tensor:
    return torch.cat([gain, torch.zeros_like(gain) if bias is None else bias])


class EncoderLayer:
    """`linears` are the fused QKV, with its queries scaled, the output, and the MLP's two.

    `norms` are the LayerNorms before attention and before the MLP. With `post_norm` the residual
    stream goes through them too, so a BERT layer begins with the last norm of the one before it.
    """

    def __init__(
        self,
        linears: Sequence[Affine],
        norms: tuple[Affine, Affine],
        heads: int,
        epsilon: float,
        *,
        post_norm: bool = False,
    ) -> None:
        pairs = zip(linears, (norms[0], None, norms[1], None), strict=True)
        self._matrices = [Matrix(layer, MANY_ROWS_BLOCK, norm) for layer, norm in pairs]
        self._norms = [_gain_and_bias(*norm) if post_norm else None for norm in norms]
        structs = [matrix.struct for matrix in self._matrices]
        self._struct = EncoderLayerStruct(*structs, *map(address, self._norms), heads, epsilon)

    def add_to(self, x: Tensor, lengths: Tensor | None = None) -> None:
        """`x` is [sequences, length, width], or with `lengths` their rows end to end."""
        lengths = torch.full(x.shape[:1], x.shape[1]) if lengths is None else lengths
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        if starts[-1] * self._matrices[0].inputs != x.numel():
            raise ValueError("The lengths and the layer's width do not describe these rows")
        layout = address(starts, torch.int64), len(lengths), int(lengths.max())
        call(library().encoder_layer, ctypes.byref(self._struct), address(x), *layout)
