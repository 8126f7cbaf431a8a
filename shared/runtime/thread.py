"""The one thread that loads, warms and runs a model.

CUDA graphs fail on any thread but the one that captured them, and containers call a handler
from a pool of threads.
"""

import contextlib
import functools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import torch
from loguru import logger

from shared import cancellation
from shared.errors import EngineStoppedError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Deferred:
    compute: Callable[[], Any]


class _Future(Future[Result]):
    def result(self, timeout: float | None = None) -> Result:
        found = super().result(timeout)
        return found.compute() if isinstance(found, _Deferred) else found


@dataclass(eq=False)
class Job(Generic[Item, Result]):
    """Its future stays pending while it runs, so that a caller can cancel it at any time."""

    item: Item
    owner: Hashable = None
    future: Future[Result] = field(default_factory=_Future)
    alone: bool = False  # its batch failed, so it is tried again in one of its own

    @property
    def done(self) -> bool:
        """Finished, failed or cancelled: no more work on it is wanted."""
        return self.future.done()

    def finish(self, result: Result) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(result)

    def finish_later(self, compute: Callable[[], Result]) -> None:
        """`compute` runs on the thread that asks for the result, so the model's goes on."""
        self.finish(cast(Result, _Deferred(functools.cache(compute))))

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)


class Loop(ABC, Generic[Item, Result]):
    """The thread's side. It is apart from ModelThread, so that dropping one can stop the other."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.stopped = False

    @abstractmethod
    def enqueue(self, jobs: list[Job[Item, Result]], owner: Hashable) -> None:
        """Called on the submitting thread, with `changed` held."""

    @abstractmethod
    def run(self, model: Any) -> None:
        """Work until `stopped` is set."""

    @abstractmethod
    def unfinished(self) -> Iterable[Job[Item, Result]]: ...

    def serve(self, load: Callable[[], Any], loaded: Future[Any]) -> None:
        try:
            with torch.inference_mode():
                model = load()
                loaded.set_result(model)
                self.run(model)
        except BaseException as error:
            if loaded.done():
                logger.exception("The worker stopped")
            else:
                loaded.set_exception(error)
        finally:
            self.stop()
            for job in list(self.unfinished()):
                job.fail(EngineStoppedError("The model has stopped"))

    def stop(self) -> None:
        with self.changed:
            self.stopped = True
            self.changed.notify()


def recover_device(error: Exception, jobs: int) -> Exception:
    """Log a batch's failure, and give an error that is safe to keep."""
    logger.opt(exception=error).warning("A batch of {} failed", jobs)
    # The traceback's frames would keep the failed batch's tensors alive.
    error = error.with_traceback(None)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # raises, and so stops the thread, if the context is lost
        torch.cuda.empty_cache()
    return error


def _shut_down(loop: Loop[Any, Any], thread: threading.Thread) -> None:
    loop.stop()
    if thread is not threading.current_thread():
        thread.join()


class ModelThread(Generic[Item, Result]):
    """Calls `load` on a new thread, and raises what it raises. `model` is what it gave."""

    def __init__(self, loop: Loop[Item, Result], load: Callable[[], Any]) -> None:
        self._loop = loop
        loaded: Future[Any] = Future()
        thread = threading.Thread(target=loop.serve, args=(load, loaded), name="model", daemon=True)
        thread.start()
        self.model = loaded.result()
        # Also runs at exit: a thread killed inside torch would abort the process.
        self.close = weakref.finalize(self, _shut_down, loop, thread)

    @property
    def alive(self) -> bool:
        return not self._loop.stopped

    def submit(self, items: Iterable[Item], owner: Hashable = None) -> list[Future[Result]]:
        """Queue items. Owners take turns, so one request's calls should name one owner."""
        owner = object() if owner is None else owner
        jobs: list[Job[Item, Result]] = [Job(item, owner) for item in items]
        with self._loop.changed:
            if self._loop.stopped:
                raise EngineStoppedError("The model has stopped")
            self._loop.enqueue(jobs, owner)
            self._loop.changed.notify()
        futures = [job.future for job in jobs]
        cancellation.watch(futures)
        return futures

    def map(self, items: Iterable[Item]) -> list[Result]:
        """One request's results in order. If an item fails, the rest are dropped."""
        futures = self.submit(items)
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()
