"""Walk a stream of samples in blocks of one size."""

from collections.abc import Generator, Iterable

import numpy as np

from shared.audio.decode import Samples


def with_context(
    blocks: Iterable[Samples], size: int, context: int
) -> Generator[tuple[Samples, slice], None, None]:
    """Each block with up to `context` samples on either side, and where it lies among them."""
    parts, count, start = [], 0, 0
    for block in blocks:
        parts.append(block)
        count += len(block)
        while count >= start + size + context:
            held = np.concatenate(parts) if len(parts) > 1 else parts[0]
            yield held[: start + size + context], slice(start, start + size)
            dropped = max(0, start + size - context)
            parts, count, start = [held[dropped:]], count - dropped, start + size - dropped
    for first in range(start, count, size):
        yield np.concatenate(parts), slice(first, first + size)
