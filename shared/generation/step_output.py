"""What a step gives back. It crosses from the device in one copy."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Values = TypeVar("Values")


class Sampled(NamedTuple, Generic[Values]):
    """On the device a field is [slots, columns], and on the host it is one slot's list."""

    tokens: Values  # one
    logprobs: Values  # of that token, or else its logit
    top_tokens: Values  # the likeliest first
    top_logprobs: Values


class Searched(NamedTuple, Generic[Values]):
    """The first three have a column for each beam, and a last for the best that has just ended."""

    tokens: Values
    logprobs: Values  # of the whole hypothesis
    parents: Values
    done: Values  # one


StepOutput = Sampled[Values] | Searched[Values]


def pack(output: StepOutput[Tensor]) -> Tensor:
    """In float32, which holds any token's id exactly."""
    return torch.cat([*output], 1)


def unpack(packed: np.ndarray, beams: int) -> Iterator[StepOutput[list[float]]]:
    """Each slot's output."""
    kind: type[StepOutput[list[float]]]
    if beams > 1:
        kind, ends = Searched, (beams + 1, 2 * (beams + 1), 3 * (beams + 1))
    else:
        kind, ends = Sampled, (1, 2, 1 + packed.shape[1] // 2)
    fields = [*map(slice, (0, *ends), (*ends, None))]
    return (kind(*map(row.__getitem__, fields)) for row in packed.tolist())
