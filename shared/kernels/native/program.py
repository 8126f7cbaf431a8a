"""The operators on the 8-bit kernels. A model's calls are recorded once, and replayed in C."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shared.kernels.native.library import (
    Before,
    Buffer,
    CallStruct,
    InputsStruct,
    Operator,
    address,
    call,
    library,
)
from shared.kernels.native.matrix import Matrix
from shared.kernels.operators import Activation, Addition, Affine, Heads, Norm, Projection

NORMS = {"layer": Before.LAYER_NORM, "rms": Before.RMS_NORM}
_ACTIVATIONS = {"exact": Before.GELU, "tanh": Before.GELU_TANH, "swiglu": Before.SWIGLU}


class Rows(NamedTuple):
    """Stands for a tensor while a model is recorded."""

    buffer: Buffer
    pending: Before = Before.AS_IS  # an activation, which the next product applies as it reads


STREAM = Rows(Buffer.INPUT)


class Program:
    """Call a model on `STREAM` with these operators, and then `replay` it on real rows.

    `block` inputs of a matrix share a scale. `rotary` is the table that call.h describes.
    """

    device = torch.device("cpu")

    def __init__(self, block: int, rotary: Tensor | None = None) -> None:
        self._block, self._rotary = block, rotary
        self._calls: Any = ()
        self._held: list[object] = []  # the calls have only their addresses
        self._strides = [0] * len(Buffer)

    def projection(
        self, norm: Norm, layer: Affine, activation: Activation | None = None
    ) -> Projection[Rows, Rows]:
        matrix = Matrix(layer, self._block, norm.weights)
        out = Rows(Buffer.SCRATCH, _ACTIVATIONS[activation]) if activation else Rows(Buffer.QUERIES)

        def project(x: Rows) -> tuple[Rows, Rows]:
            self._multiply(matrix, x, out, before=NORMS[norm.kind], epsilon=norm.epsilon)
            if norm.replaces_stream:
                gain, bias = norm.weights
                gains = torch.cat([gain, torch.zeros_like(gain) if bias is None else bias])
                self._record(Operator.NORMALIZE, x, gains, width=len(gain), epsilon=norm.epsilon)
            return x, out

        return project

    def addition(self, layer: Affine) -> Addition[Rows, Rows]:
        matrix = Matrix(layer, self._block)
        return lambda x, y: self._multiply(matrix, y, x, before=y.pending, adds=True)

    def cached_attention(self, heads: Heads, qkv: Rows) -> Rows:
        return self._attention(Operator.CACHED_ATTENTION, heads, qkv)

    def cross_attention(self, heads: Heads, queries: Rows) -> Rows:
        assert heads.scale == 1, "the weights must hold the scale"
        return self._attention(Operator.CROSS_ATTENTION, heads, queries)

    def packed_attention(self, heads: Heads, qkv: Rows) -> Rows:
        assert heads.scale == 1, "the weights must hold the scale"
        return self._attention(Operator.PACKED_ATTENTION, heads, qkv)

    def replay(self, x: Tensor, inputs: InputsStruct) -> None:
        """Change the float32 rows `x` in place. `inputs` has what attention needs."""
        inputs.rows, inputs.buffers[Buffer.INPUT] = x.numel() // x.shape[-1], address(x)
        inputs.strides[:] = x.shape[-1], *self._strides[1:]
        call(library().replay, self._calls, len(self._calls), ctypes.byref(inputs))

    def _attention(self, kind: Operator, heads: Heads, rows: Rows) -> Rows:
        self._record(
            kind,
            rows,
            heads.qk_norm,
            heads=heads.count,
            kv_heads=heads.kv_count,
            head_dim=heads.width,
            cache_index=heads.layer,
            epsilon=heads.epsilon,
            scale=heads.scale,
            rotary=address(self._rotary if heads.rotary else None),
        )
        return rows

    def _multiply(self, matrix: Matrix, source: Rows, target: Rows, **fields: Any) -> Rows:
        self._held.append(matrix)
        self._strides[target.buffer] = max(self._strides[target.buffer], matrix.outputs)
        self._record(
            Operator.MULTIPLY, source, target=target.buffer, matrix=matrix.pointer, **fields
        )
        return target

    def _record(self, kind: Operator, rows: Rows, gains: Tensor | None = None, **more: Any) -> None:
        self._held.append(gains)
        new = CallStruct(kind=kind, source=rows.buffer, gains=address(gains), **more)
        self._calls = (CallStruct * (len(self._calls) + 1))(*self._calls, new)
