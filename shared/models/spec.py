"""What tells one decoder from another: GPT, Whisper's decoder and the Llama family."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from shared.kernels.native.matrix import Affine as Affine


@dataclass(frozen=True)
class DecoderSpec:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    encoder_positions: int = 0  # the most that cross-attention reads, or 0 without it
    norm: Literal["layer", "rms"] = "layer"
    epsilon: float = 1e-5
    activation: Literal["exact", "tanh", "swiglu"] = "exact"  # the first two are kinds of GELU
    scaled_queries: bool = False  # the weights already hold attention's 1 / sqrt(head_dim)

    @property
    def attention_scale(self) -> float:
        return 1.0 if self.scaled_queries else self.head_dim**-0.5

    def cache_shape(self, rows: int, positions: int) -> tuple[int, ...]:
        """Each layer's keys, and then its values."""
        return 2 * self.layers, rows, self.kv_heads, positions, self.head_dim


@dataclass(frozen=True)
class CrossWeights:
    norm: Affine
    q_proj: Affine
    kv_proj: Affine  # of the encoder's output
    o_proj: Affine


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Affine
    qkv_proj: Affine
    o_proj: Affine
    mlp_norm: Affine
    up_proj: Affine  # with SwiGLU, the gate and then the value
    down_proj: Affine
    rotary: bool = False  # in each query and key head, neighbouring values rotate together
    qk_norm: Tensor | None = None  # gains [heads + kv_heads, head_dim]
    cross: CrossWeights | None = None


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
