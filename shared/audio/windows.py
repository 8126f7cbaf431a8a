"""Walk a stream of samples in blocks of one size."""

from collections.abc import Generator, Iterable

import numpy as np

from shared.audio.decode import Samples


def with_context(
    blocks: Iterable[Samples], size: int, context: int
) -> Generator[tuple[Samples, slice], None, None]:
    """Each block with up to `context` samples on either side, and where it lies among them."""
    held, start = None, 0
    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        while len(held) >= start + size + context:
            yield held[: start + size + context], slice(start, start + size)
            dropped = max(0, start + size - context)
            held, start = held[dropped:], start + size - dropped
    if held is not None:
        for first in range(start, len(held), size):
            yield held, slice(first, first + size)
