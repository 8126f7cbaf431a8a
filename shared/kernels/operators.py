"""What a back end supplies, so that a model's layer is written only once.

`Rows` is the back end's own kind of value: a tensor, or a stand-in for one while it records.
`Stream` is its form of the residual stream.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

Rows = TypeVar("Rows")
Stream = TypeVar("Stream")

Affine = tuple[Tensor, Tensor | None]  # a linear layer's weight or a norm's gain, and its bias
# The first two are kinds of GELU. The last three multiply one half of a row by the other.
Activation = Literal["exact", "tanh", "relu", "silu", "swiglu", "geglu", "glu"]


@dataclass(frozen=True)
class Norm:
    weights: Affine
    kind: Literal["layer", "rms"]
    epsilon: float
    replaces_stream: bool = False  # the residual stream goes through it too, as in BERT


@dataclass(frozen=True)
class Heads:
    """One layer's attention."""

    layer: int  # whose part of the KV cache it uses
    count: int
    kv_count: int
    width: int
    scale: float
    epsilon: float
    rotary: bool
    qk_norm: Tensor | None
    # In an encoder's local attention, how many positions a query sees on each side of its own.
    window: int | None = None


@dataclass(frozen=True)
class Packing:
    """Sequences that lie end to end. A fused kernel reads only the last two fields."""

    lengths: Sequence[int]
    starts: Tensor  # int32, on the device: each one's first row, and then the end
    longest: int


def starts_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


Projection = Callable[[Stream], tuple[Stream, Rows]]  # gives the stream too, which it may change
Addition = Callable[[Stream, Rows], Stream]
Attention = Callable[[Heads, Rows], Rows]  # from queries, with any keys and values beside them


class Operators(Protocol[Stream, Rows]):
    """Each method prepares its weights, and gives the function that applies them."""

    @property
    def device(self) -> torch.device: ...

    def projection(
        self, norm: Norm, layer: Affine, activation: Activation | None = None
    ) -> Projection[Stream, Rows]:
        """A linear layer, with a norm before it and an activation after it."""

    def addition(self, layer: Affine) -> Addition[Stream, Rows]:
        """A linear layer whose result is added to the residual stream, which it may overwrite."""
