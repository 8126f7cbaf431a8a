"""An encoder's layer: on the 8-bit kernels where they run, and otherwise on torch."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from shared.kernels.native.library import InputsStruct, address, has_kernels
from shared.kernels.native.matrix import MANY_ROWS_BLOCK
from shared.kernels.native.program import STREAM, Program
from shared.kernels.operators import Heads
from shared.kernels.torch_operators import Residual, TorchOperators
from shared.models.layer import Layer
from shared.models.spec import LayerSpec, LayerWeights


class Sequences(Protocol):
    """Knows which rows belong together."""

    @property
    def lengths(self) -> Tensor | None:
        """Of sequences that lie end to end. None is for rows of [sequences, length, width]."""

    def attend(self, heads: Heads, qkv: Tensor) -> Tensor:
        """Attention in torch."""


EncoderLayer = Callable[[Residual, Sequences], Residual]  # which may overwrite its input


def _is_recordable(weights: LayerWeights, spec: LayerSpec) -> bool:
    """The C has no GeGLU, and its packed attention has neither rotary nor a window."""
    return spec.activation != "geglu" and not weights.rotary and weights.window is None


def build_encoder_layer(
    weights: LayerWeights, spec: LayerSpec, operators: TorchOperators
) -> EncoderLayer:
    in_8_bits = operators.runtime.int8 and has_kernels(operators.runtime)
    if not (in_8_bits and _is_recordable(weights, spec)):
        layer = Layer(weights, spec, operators)
        return lambda x, sequences: layer(x, sequences.attend)
    program = Program(MANY_ROWS_BLOCK)
    Layer(weights, spec, program)(STREAM, program.packed_attention)

    def replay(stream: Residual, sequences: Sequences) -> Residual:
        x = stream.total()
        if (lengths := sequences.lengths) is None:
            lengths = torch.full(x.shape[:1], x.shape[1])
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        if starts[-1] * spec.width != x.numel():
            raise ValueError("The lengths and the layer's width do not describe these rows")
        inputs = InputsStruct(in_blocks=True, sequences=len(lengths), longest=int(lengths.max()))
        inputs.starts = address(starts, torch.int64)
        program.replay(x, inputs)
        return Residual(x)

    return replay
