"""The decoder on the CPU's 8-bit kernels. A step, or a run of a prompt's tokens, is one call."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shared.kernels.native.encoder import MANY_ROWS_BLOCK
from shared.kernels.native.library import (
    Before,
    DecoderLayerStruct,
    DecoderStruct,
    PassStruct,
    address,
    call,
    library,
)
from shared.kernels.native.matrix import Matrix, aligned_bytes
from shared.models.spec import DecoderWeights, LayerWeights

CACHE_DTYPE = torch.float16

_BLOCK = 128  # weights, and activations, that share one scale
_NORMS = {"layer": Before.LAYER_NORM, "rms": Before.RMS_NORM}
_ACTIVATIONS = {"exact": Before.GELU, "tanh": Before.GELU_TANH, "swiglu": Before.SWIGLU}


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
    def __init__(self, weights: DecoderWeights) -> None:
        self._spec = spec = weights.spec
        angles = weights.rotary_angles()
        self._rotary = None if angles is None else _rotary_table(angles)
        self._held: list[object] = []  # the structures have only their addresses
        self._cross_kv_proj: list[Matrix] = []
        layers = (DecoderLayerStruct * spec.layers)(*map(self._layer, weights.layers()))
        self._struct = DecoderStruct(
            *(spec.layers, spec.width, spec.heads, spec.kv_heads, spec.head_dim),
            *(_NORMS[spec.norm], _ACTIVATIONS[spec.activation], spec.epsilon, spec.attention_scale),
            layers,
        )
        norm, matrix = weights.head()
        self._head = Matrix((matrix, None), _BLOCK, norm, centred=True)
        self._struct.head = self._head.struct
        self._struct.mean_row = address(self._head.mean_row)

    def _layer(self, weights: LayerWeights) -> DecoderLayerStruct:
        matrices = [
            Matrix(weights.qkv_proj, _BLOCK, weights.attention_norm),
            Matrix(weights.o_proj, _BLOCK),
            Matrix(weights.up_proj, _BLOCK, weights.mlp_norm),
            Matrix(weights.down_proj, _BLOCK),
        ]
        if cross := weights.cross:
            assert self._spec.scaled_queries
            matrices += [Matrix(cross.q_proj, _BLOCK, cross.norm), Matrix(cross.o_proj, _BLOCK)]
            self._cross_kv_proj.append(Matrix(cross.kv_proj, MANY_ROWS_BLOCK))
        qk_norm = None if weights.qk_norm is None else weights.qk_norm.contiguous()
        self._held += [matrices, qk_norm]
        return DecoderLayerStruct(
            *(matrix.struct for matrix in matrices),
            qk_norm=address(qk_norm),
            rotary=address(self._rotary if weights.rotary else None),
        )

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
        logits = torch.empty(scored, self._struct.head.outputs)
        work = PassStruct(
            *(address(x), slots, tokens, beams, address(positions, torch.int64)),
            *(address(cache, CACHE_DTYPE), cache.stride(0), capacity),
            ancestry=address(ancestry, torch.uint8),
            logits=address(logits),
            scored=scored,
        )
        if cross:
            work.cross = (ctypes.c_void_p * slots)(*(one.memory.data_ptr() for one in cross))
            work.windows = (ctypes.c_int32 * slots)(*(one.positions for one in cross))
        if watched:
            work.watched = (ctypes.c_void_p * (spec.layers * spec.heads))()
            for (layer, head), scores in watched.items():
                work.watched[layer * spec.heads + head] = address(scores)
        call(library().decode, ctypes.byref(self._struct), ctypes.byref(work))
        return logits
