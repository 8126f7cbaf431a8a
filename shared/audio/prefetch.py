"""Run a pipeline's stages on threads, a little ahead of the next stage."""

import contextvars
import functools
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from shared.settings import Settings

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8  # of one stage. More would wait for the stages that have one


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


def _thread_count() -> int:
    return min(Settings.from_env().cores, _MOST_THREADS)


def audio_threads() -> ThreadPoolExecutor:
    """As many as the model has. Each starts only when the others are busy."""
    return ThreadPoolExecutor(_thread_count(), "audio")


def side_by_side(
    function: Callable[[Item], Result], items: Generator[Item, None, None]
) -> Generator[Result, None, None]:
    """As `map`. It holds one result for each of its threads."""
    threads, pool, ahead = _thread_count(), audio_threads(), deque[Future[Result]]()
    try:
        for item in items:
            ahead.append(pool.submit(function, item))
            while ahead and (len(ahead) > threads or ahead[0].done()):
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        items.close()
