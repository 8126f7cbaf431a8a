"""The decoder on the CPU's 8-bit kernels. One replay runs all of its layers."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shared.kernels.native.library import InputsStruct, address, call, library
from shared.kernels.native.matrix import MANY_ROWS_BLOCK, Matrix, aligned_bytes
from shared.kernels.native.program import NORMS, STREAM, Program
from shared.models.layer import Layer
from shared.models.spec import DecoderWeights

CACHE_DTYPE = torch.float16

_BLOCK = 128  # weights, and activations, that share one scale


@dataclass(frozen=True)
class PackedCross:
    """One chunk's cross-attention keys and values in 8 bits, for every layer and head."""

    memory: Tensor
    positions: int


def _rotary_table(angles: Tensor) -> Tensor:
    cosines, sines = angles.cos(), angles.sin()
    pairs = torch.stack([cosines, cosines], -1), torch.stack([-sines, sines], -1)
    return torch.stack(pairs, 1).float()


class NativeDecoder:
    def __init__(self, weights: DecoderWeights, *, head: bool) -> None:
        self._spec = spec = weights.spec
        angles = weights.rotary_angles()
        self._program = program = Program(_BLOCK, None if angles is None else _rotary_table(angles))
        self._cross_kv_proj: list[Matrix] = []
        x, cross = STREAM, program.cross_attention if spec.encoder_positions else None
        for number, own in enumerate(weights.layers()):
            x = Layer(own, spec, program, number)(x, program.cached_attention, cross)
            if own.cross:
                self._cross_kv_proj.append(Matrix(own.cross.kv_proj, MANY_ROWS_BLOCK))
        self._head = None
        if head:
            norm, matrix = weights.head()
            self._head = Matrix((matrix, None), _BLOCK, norm, centred=True)

    def pack_cross(self, encoded: Tensor) -> PackedCross:
        """From an encoder's output [positions, width]."""
        spec, positions, encoded = self._spec, len(encoded), encoded.float()
        size = spec.layers * spec.heads * library().head_bytes(positions, spec.head_dim)
        memory = aligned_bytes(size).view(spec.layers, -1)
        for kv_proj, layer in zip(self._cross_kv_proj, memory, strict=True):
            kv, shape = kv_proj(encoded), (positions, spec.heads, spec.head_dim)
            call(library().pack_heads, address(kv), *shape, address(layer, torch.uint8))
        return PackedCross(memory, positions)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        cache: Tensor,
        *,
        scored: int,
        ancestry: Tensor | None = None,
        cross: Sequence[PackedCross] = (),
        watched: dict[tuple[int, int], Tensor] | None = None,
    ) -> Tensor:
        """Logits [scored, vocabulary] of the last rows of `x` [slots, tokens, beams, width].

        `x` is overwritten. It goes into `cache` [2 * layers, slots, kv_heads, capacity, beams,
        head_dim] from each slot's `positions` on. For the layers and heads that it names,
        `watched` gets the cross-attention scores [tokens, encoder positions].
        """
        spec, (slots, tokens, beams, _), capacity = self._spec, x.shape, cache.shape[3]
        if max(positions.tolist()) + tokens > min(capacity, spec.max_positions):
            raise IndexError(f"The cache holds only {min(capacity, spec.max_positions)} positions")
        assert len(cross) == (slots if spec.encoder_positions else 0)
        inputs = InputsStruct(
            longest=max(capacity, spec.encoder_positions),
            sequences=slots,
            tokens=tokens,
            beams=beams,
            starts=address(positions, torch.int64),
            cache=address(cache, CACHE_DTYPE),
            cache_stride=cache.stride(0),
            capacity=capacity,
            ancestry=address(ancestry, torch.uint8),
        )
        if cross:
            inputs.cross = (ctypes.c_void_p * slots)(*(one.memory.data_ptr() for one in cross))
            inputs.windows = (ctypes.c_int32 * slots)(*(one.positions for one in cross))
        if watched:
            inputs.watched = (ctypes.c_void_p * (spec.layers * spec.heads))()
            for (layer, head), scores in watched.items():
                inputs.watched[layer * spec.heads + head] = address(scores)
        self._program.replay(x, inputs)
        if self._head is None:
            return torch.empty(scored, 0)
        last = x.view(-1, spec.width)[inputs.rows - scored :]
        return self._head(last, NORMS[spec.norm], spec.epsilon, in_blocks=False)
