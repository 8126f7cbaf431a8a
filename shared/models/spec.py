"""What tells one model from another: GPT, Whisper, BERT, ModernBERT and the Llama family."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from shared.kernels.operators import Activation, Affine, Norm

Biased = tuple[Tensor, Tensor]  # an Affine that has a bias


def stacked(layers: Sequence[Biased]) -> Biased:
    """One linear layer that gives the outputs of them all."""
    return torch.cat([weight for weight, _ in layers]), torch.cat([bias for _, bias in layers])


def in_rotary_pairs(rows: Tensor, head_dim: int) -> Tensor:
    """Put the two values of a head that rotate together side by side.

    transformers keeps them half a head apart.
    """
    return rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


@dataclass(frozen=True)
class LayerSpec:
    """All that describes an encoder."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    _: KW_ONLY
    norm: Literal["layer", "rms"] = "layer"
    # A norm follows each sum. A layer then begins with the last norm of the one before it.
    post_norm: bool = False
    epsilon: float = 1e-5
    activation: Activation = "exact"
    scaled_queries: bool = False  # the weights already hold attention's 1 / sqrt(head_dim)

    @property
    def attention_scale(self) -> float:
        return 1.0 if self.scaled_queries else self.head_dim**-0.5

    def norm_of(self, weights: Affine) -> Norm:
        return Norm(weights, self.norm, self.epsilon, self.post_norm)


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(LayerSpec):
    layers: int
    max_positions: int
    encoder_positions: int = 0  # the most that cross-attention reads, or 0 without it

    def cache_shape(self, rows: int, positions: int) -> tuple[int, ...]:
        """Each layer's keys, and then its values."""
        return 2 * self.layers, rows, self.kv_heads, positions, self.head_dim


@dataclass(frozen=True)
class CrossWeights:
    norm: Affine
    q_proj: Affine
    kv_proj: Biased  # of the encoder's output
    o_proj: Affine


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Affine
    qkv_proj: Affine
    o_proj: Affine
    mlp_norm: Affine
    up_proj: Affine  # with SwiGLU or GeGLU, the gate and then the value
    down_proj: Affine
    rotary: bool = False  # in each query and key head, neighbouring values rotate together
    qk_norm: Tensor | None = None  # gains [heads + kv_heads, head_dim]
    cross: CrossWeights | None = None
    window: int | None = None  # of local attention, as `Heads` has it
    # `attention_norm` is the embeddings' norm, so the residual stream goes through it too.
    norms_embeddings: bool = False


class DecoderWeights(Protocol):
    """Reads float32 tensors as they are asked for, so that a model is never in memory twice."""

    @property
    def spec(self) -> DecoderSpec: ...

    def layers(self) -> Iterator[LayerWeights]: ...

    def embeddings(self) -> tuple[Tensor, Tensor | None]:
        """Of tokens, and of positions where those are learned."""

    def rotary_angles(self) -> Tensor | None:
        """[positions, head_dim / 2]."""

    def head(self) -> tuple[Affine, Tensor]:
        """The last norm, and the output matrix."""
