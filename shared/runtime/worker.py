"""One thread that owns a model, and batches whatever requests are waiting.

CUDA graphs fail on any thread but the one that captured them, and containers call a handler
from a pool, so the model is loaded, warmed and run here alone.
"""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
from loguru import logger

from shared import cancellation
from shared.errors import EngineStoppedError

Item = TypeVar("Item")
Result = TypeVar("Result")

# A second batch lets a newcomer start while a long one runs. More would only shrink batches.
OPEN_BATCHES = 2
_TURN_SECONDS = 0.05


@dataclass(eq=False)
class Job(Generic[Item, Result]):
    """Its future stays pending while it runs, so that a caller can cancel it at any time."""

    item: Item
    owner: Hashable = None
    future: Future[Result] = field(default_factory=Future)
    alone: bool = False

    @property
    def done(self) -> bool:
        """Finished, failed or cancelled: no more work on it is wanted."""
        return self.future.done()

    def finish(self, result: Result) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)


class BatchModel(Protocol[Item, Result]):
    def batch_key(self, item: Item, /) -> Hashable:
        """Only items with equal keys share a batch."""

    def batch_share(self, item: Item, /) -> float:
        """The part of one batch's time and memory that an item takes. A batch holds 1."""

    def run(self, jobs: Sequence[Job[Item, Result]], /) -> Generator[None, None, None]:
        """Finish each job as soon as its result is known, and yield between steps.

        Another batch may run at each yield, so a batch keeps its state to itself. If this
        raises, the unfinished jobs are run again, each alone.
        """


def plan_batch(
    queues: Iterable[Iterable[Job[Item, Result]]], model: BatchModel[Item, Result]
) -> list[Job[Item, Result]]:
    """Take one job from the front of each queue in turn, until no more fit."""
    batch: list[Job[Item, Result]] = []
    room = 1 + 1e-9
    turns = deque(iter(queue) for queue in queues)
    while turns:
        queue = turns.popleft()
        job = next((job for job in queue if not job.done), None)
        if job is None:
            continue
        share = model.batch_share(job.item)
        if not batch and job.alone:
            return [job]
        if batch and (
            job.alone or share > room or model.batch_key(job.item) != model.batch_key(batch[0].item)
        ):
            continue
        batch.append(job)
        room -= share
        turns.append(queue)
    return batch


@dataclass(eq=False)
class _Batch(Generic[Item, Result]):
    jobs: list[Job[Item, Result]]
    steps: Generator[None, None, None]


class _Loop(Generic[Item, Result]):
    """The thread's side, apart from Worker so that dropping a Worker can stop it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.stopped = False
        self.waiting: dict[Hashable, deque[Job[Item, Result]]] = {}
        self.open: deque[_Batch[Item, Result]] = deque()

    def serve(self, load: Callable[[], BatchModel[Item, Result]], loaded: Future[Any]) -> None:
        try:
            with torch.inference_mode():
                model = load()
                loaded.set_result(model)
                while self._admit(model):
                    if self.open:
                        self._give_turn(self.open[0])
        except BaseException as error:
            if loaded.done():
                logger.exception("The worker stopped")
            else:
                loaded.set_exception(error)
        finally:
            self.stop()
            for jobs in (*self.waiting.values(), *(batch.jobs for batch in self.open)):
                for job in jobs:
                    job.fail(EngineStoppedError("The model has stopped"))

    def stop(self) -> None:
        with self.changed:
            self.stopped = True
            self.changed.notify()

    def _admit(self, model: BatchModel[Item, Result]) -> bool:
        """Wait for work, and open a batch for the requests that have none. False once stopped."""
        with self.changed:
            self.changed.wait_for(lambda: self.stopped or self.waiting or self.open)
            if len(self.open) < OPEN_BATCHES:
                served = {job.owner for batch in self.open for job in batch.jobs}
                owners = [owner for owner in self.waiting if owner not in served]
                jobs = plan_batch((self.waiting[owner] for owner in owners), model)
                self._dequeue(owners, set(jobs))
                if jobs:
                    self.open.appendleft(_Batch(jobs, model.run(jobs)))
            return not self.stopped

    def _dequeue(self, owners: list[Hashable], taken: set[Job[Item, Result]]) -> None:
        served = {job.owner for job in taken}
        for owner in owners:
            queue = self.waiting[owner]
            while queue and (queue[0] in taken or queue[0].done):
                queue.popleft()
            if not queue:
                del self.waiting[owner]
            elif owner in served:
                self.waiting[owner] = self.waiting.pop(owner)  # to the back of the line

    def _give_turn(self, batch: _Batch[Item, Result]) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        try:
            for _ in batch.steps:
                if all(job.done for job in batch.jobs):
                    batch.steps.close()
                elif time.monotonic() > deadline:
                    self.open.rotate(-1)
                    return
            if not all(job.done for job in batch.jobs):
                raise RuntimeError("The model left an item without a result")
        except Exception as error:
            self._recover(batch, error)
        self.open.remove(batch)

    def _recover(self, batch: _Batch[Item, Result], error: Exception) -> None:
        logger.opt(exception=error).warning("A batch of {} failed", len(batch.jobs))
        # The traceback's frames would keep the failed batch's tensors alive.
        error = error.with_traceback(None)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # raises, and so stops the worker, if the context is lost
            torch.cuda.empty_cache()
        if len(batch.jobs) == 1:
            batch.jobs[0].fail(error)
            return
        with self.changed:
            for job in reversed(batch.jobs):
                job.alone = True
                self.waiting.setdefault(job.owner, deque()).appendleft(job)


def _shut_down(loop: _Loop[Any, Any], thread: threading.Thread) -> None:
    loop.stop()
    if thread is not threading.current_thread():
        thread.join()


class Worker(Generic[Item, Result]):
    """Calls `load` on a new thread, and raises what it raises. It never waits to fill a batch."""

    def __init__(self, load: Callable[[], BatchModel[Item, Result]]) -> None:
        self._loop: _Loop[Item, Result] = _Loop()
        loaded: Future[BatchModel[Item, Result]] = Future()
        thread = threading.Thread(
            target=self._loop.serve, args=(load, loaded), name="model", daemon=True
        )
        thread.start()
        self.model = loaded.result()
        # Also runs at exit: a thread killed inside torch would abort the process.
        self.close = weakref.finalize(self, _shut_down, self._loop, thread)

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
            self._loop.waiting.setdefault(owner, deque()).extend(jobs)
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


def run_now(model: BatchModel[Item, Result], items: Iterable[Item]) -> list[Result]:
    """Run one batch on the calling thread, as a warm-up does."""
    jobs: list[Job[Item, Result]] = [Job(item) for item in items]
    for _ in model.run(jobs):
        pass
    return [job.future.result(timeout=0) for job in jobs]
