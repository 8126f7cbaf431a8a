import gc
import platform
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared.errors import EngineStoppedError
from shared.runtime.memory import keep_freed_memory
from shared.runtime.worker import Job, Worker, plan_batch

Item = namedtuple("Item", "name key share", defaults=(0, 0.25))


class Model:
    """Echoes names. "held" blocks the thread, "endless" yields until it is cancelled."""

    def __init__(self):
        self.batches, self.threads = [], {threading.get_ident()}
        self.started, self.release, self.closed = (threading.Event() for _ in range(3))

    def batch_key(self, item):
        return item.key

    def batch_share(self, item):
        return item.share

    def run(self, jobs):
        names = [job.item.name for job in jobs]
        self.batches.append(names)
        self.threads.add(threading.get_ident())
        self.started.set()
        if "held" in names:
            self.release.wait(10)
        if "bad" in names:
            raise MemoryError("out of memory")
        if "fatal" in names:
            raise SystemExit
        try:
            while "endless" in names:
                yield
        except GeneratorExit:
            self.closed.set()
            raise
        for job in jobs:
            job.finish(job.item.name)


@pytest.fixture
def held():
    """A worker that is busy until `release` is set, so that work queues up."""
    worker = Worker(Model)
    worker.submit([Item("held")])
    assert worker.model.started.wait(10)
    yield worker
    worker.model.release.set()
    worker.close()


def test_waiting_requests_share_a_batch_and_take_turns(held):
    futures = held.submit([Item(f"a{n}") for n in range(5)]) + held.submit([Item("b")])
    held.model.release.set()
    assert [future.result(10) for future in futures] == ["a0", "a1", "a2", "a3", "a4", "b"]
    assert held.model.batches[1:] == [["a0", "b", "a1", "a2"], ["a3", "a4"]]


def test_a_failure_touches_only_its_own_item(held):
    (good,), (bad,) = held.submit([Item("good")]), held.submit([Item("bad")])
    held.model.release.set()
    assert good.result(10) == "good"
    assert isinstance(bad.exception(10), MemoryError)
    assert held.map([Item("next")]) == ["next"]


def test_a_cancelled_item_never_runs(held):
    held.submit([Item("dropped")])[0].cancel()
    held.model.release.set()
    held.map([Item("kept")])
    assert held.model.batches == [["held"], ["kept"]]


def test_a_newcomer_passes_a_long_batch_which_can_be_cancelled():
    worker = Worker(Model)
    (endless,) = worker.submit([Item("endless")])
    assert worker.model.started.wait(10)
    assert worker.submit([Item("quick")])[0].result(10) == "quick"
    assert endless.cancel()
    assert worker.model.closed.wait(10)


def test_one_thread_loads_and_runs_whoever_calls():
    worker = Worker(Model)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: worker.map([Item(n), Item(-n)]), range(200)))
    assert replies == [[n, -n] for n in range(200)]
    assert len(worker.model.threads) == 1
    assert threading.get_ident() not in worker.model.threads


def test_a_dead_worker_fails_what_waits(held):
    futures = held.submit([Item("fatal", share=1), Item("waiting")])
    held.model.release.set()
    assert all(isinstance(future.exception(10), EngineStoppedError) for future in futures)
    assert not held.alive
    with pytest.raises(EngineStoppedError):
        held.submit([Item("late")])


def test_a_failed_load_raises_in_the_caller():
    with pytest.raises(ZeroDivisionError):
        Worker(lambda: 1 / 0)


def test_dropping_a_worker_ends_its_thread():
    worker = Worker(Model)
    (ident,) = worker.model.threads
    del worker
    gc.collect()
    assert ident not in {thread.ident for thread in threading.enumerate()}


ITEMS = st.builds(Item, st.just("x"), st.integers(0, 1), st.floats(0.05, 1.5))


@given(st.lists(st.lists(ITEMS, min_size=1, max_size=6), min_size=1, max_size=5))
def test_a_batch_is_alike_within_budget_and_in_each_requests_order(requests):
    queues = [[Job(item) for item in items] for items in requests]
    batch = plan_batch(queues, Model())
    assert batch[0] is queues[0][0]
    assert len({job.item.key for job in batch}) == 1
    assert len(batch) == 1 or sum(job.item.share for job in batch) <= 1.000001
    for queue in queues:
        taken = [job for job in batch if job in queue]
        assert taken == queue[: len(taken)]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators need no trimming")
def test_holes_in_the_heap_are_returned_between_batches(monkeypatch):
    keep_freed_memory()
    worker, process = Worker(Model), psutil.Process()
    blocks = [b"x" * 2**20 for _ in range(128)]
    del blocks[::2]
    before = process.memory_info().rss
    monkeypatch.setattr("shared.runtime.worker._TRIM_SECONDS", 0)
    for name in ("a", "b"):  # the second starts once the heap is trimmed
        worker.map([Item(name)])
    worker.close()
    assert before - process.memory_info().rss > 48 * 2**20
