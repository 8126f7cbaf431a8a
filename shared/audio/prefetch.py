"""Run one stage of a pipeline on its own thread, a little ahead of the next."""

import contextvars
import functools
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def prefetched(items: Generator[Item, None, None], depth: int) -> Generator[Item, None, None]:
    """The same items, none of which may be None. An error is raised at its place among them."""
    pool = ThreadPoolExecutor(1, "prefetch")
    # In the caller's context, so that the stage stops too when the request is cancelled.
    fetch = functools.partial(contextvars.copy_context().run, next, items, None)
    try:
        ahead = deque(pool.submit(fetch) for _ in range(depth))
        while (item := ahead.popleft().result()) is not None:
            ahead.append(pool.submit(fetch))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
        items.close()
