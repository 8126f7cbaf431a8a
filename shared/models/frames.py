"""What an encoder gives whose frames are read one by one, by a CTC head or a transducer."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from shared.audio.decode import Samples
from shared.runtime.work import Work


class Frames(NamedTuple):
    """A batch's frames. Rows between one clip's end and the next one's start are padding."""

    rows: Tensor
    starts: Sequence[int]
    lengths: Sequence[int]


class FrameEncoder(Protocol):
    @property
    def samples_a_frame(self) -> int: ...

    def __call__(self, clips: Sequence[Samples]) -> Work[Frames]:
        """On a GPU, the rows hold only until the next call."""
