"""A thread that runs whatever requests are waiting as one batch, for models that do not decode."""

import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from shared.runtime.memory import return_freed_memory
from shared.runtime.thread import Job, Loop, ModelThread, recover_device
from shared.stats import EngineStats, observe_batch

Item = TypeVar("Item")
Result = TypeVar("Result")

# A second batch lets a newcomer start while a long one runs. More would only shrink batches.
OPEN_BATCHES = 2
_TURN_SECONDS = 0.05
_TRIM_SECONDS = 5  # seldom, since the next batch has to fault its pages in again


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
    share_left = 1 + 1e-9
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
            job.alone
            or share > share_left
            or model.batch_key(job.item) != model.batch_key(batch[0].item)
        ):
            continue
        batch.append(job)
        share_left -= share
        turns.append(queue)
    return batch


@dataclass(eq=False)
class _Batch(Generic[Item, Result]):
    jobs: list[Job[Item, Result]]
    steps: Generator[None, None, None]


class _BatchLoop(Loop[Item, Result]):
    def __init__(self) -> None:
        super().__init__()
        self.waiting: dict[Hashable, deque[Job[Item, Result]]] = {}
        self.open: deque[_Batch[Item, Result]] = deque()

    def enqueue(self, jobs: list[Job[Item, Result]], owner: Hashable) -> None:
        self.waiting.setdefault(owner, deque()).extend(jobs)

    def run(self, model: BatchModel[Item, Result]) -> None:
        trimmed = time.monotonic()
        while self._admit(model):
            if self.open:
                self._give_turn(self.open[0])
            if time.monotonic() - trimmed > _TRIM_SECONDS:
                return_freed_memory()
                trimmed = time.monotonic()

    def unfinished(self) -> Iterable[Job[Item, Result]]:
        for jobs in (*self.waiting.values(), *(batch.jobs for batch in self.open)):
            yield from jobs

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
                    observe_batch(len(jobs))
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
        error = recover_device(error, len(batch.jobs))
        if len(batch.jobs) == 1:
            batch.jobs[0].fail(error)
            return
        with self.changed:
            for job in reversed(batch.jobs):
                job.alone = True
                self.waiting.setdefault(job.owner, deque()).appendleft(job)


class Worker(ModelThread[Item, Result]):
    """Calls `load` on a new thread, and raises what it raises. It never waits to fill a batch."""

    model: BatchModel[Item, Result]
    _loop: _BatchLoop[Item, Result]

    def __init__(self, load: Callable[[], BatchModel[Item, Result]]) -> None:
        super().__init__(_BatchLoop(), load)

    @property
    def stats(self) -> EngineStats:
        loop = self._loop
        with loop.changed:
            running = sum(len(batch.jobs) for batch in list(loop.open))
            return EngineStats(running, sum(map(len, loop.waiting.values())))


def run_now(model: BatchModel[Item, Result], items: Iterable[Item]) -> list[Result]:
    """Run one batch on the calling thread, as a warm-up does."""
    jobs: list[Job[Item, Result]] = [Job(item) for item in items]
    for _ in model.run(jobs):
        pass
    return [job.future.result(timeout=0) for job in jobs]
