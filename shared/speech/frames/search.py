"""What a search over frames takes and gives."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from shared.models.frames import Frames
from shared.runtime.work import Work


class Emission(NamedTuple):
    token: int
    frame: int
    frames: int  # that it lasts
    log_probability: float


# From the tokens' log-probabilities, those that write nothing new, and the clip's number in its
# batch, to the token to take.
Choose = Callable[[np.ndarray, tuple[int, ...], int], int]


class Search(Protocol):
    def __call__(self, frames: Frames, choose: Choose | None = None) -> Work[list[list[Emission]]]:
        """Each clip's tokens. Without `choose`, the likeliest is taken at every step."""
