"""A load test's steps: a number of clients, each sending its next request once it is answered."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from endpoint_handlers.client.models import Answer
from endpoint_handlers.probe.latency import Latency
from endpoint_handlers.probe.options import LoadPlan

# Sends the request with this number, and gives its answer and its amount of work.
Send = Callable[[int], tuple[Answer, float]]

_GROWTH = 1.05  # the least gain in rate that is more than noise
_FLAT_STEPS = 2  # without growth, to stop: batching can pay at four clients and not at two
MOST_ERRORS = 0.05  # the share of a step's requests that may fail
_PAUSE_AFTER_ERROR = 0.1  # seconds, or clients would flood an endpoint that turns them away


@dataclass(frozen=True)
class LoadStep:
    clients: int
    seconds: float
    requests: int
    errors: dict[str, int]  # by their message
    # A step that failed has neither, since they would be of whichever requests got through.
    rate: float | None  # the work that was answered, a second
    latency: Latency | None  # of the requests that were answered

    @property
    def failed(self) -> int:
        return sum(self.errors.values())


def run_step(send: Send, clients: int, plan: LoadPlan) -> LoadStep:
    """The clock runs until the last answer, so every request that is counted is also timed."""
    numbers, stopped = itertools.count(), threading.Event()
    seconds: list[float] = []
    amounts: list[float] = []
    errors: list[str] = []

    def client(_: int) -> None:
        while not stopped.is_set() and (number := next(numbers)) < plan.max_requests:
            answer, amount = send(number)
            if answer.error is None:
                seconds.append(answer.seconds)
                amounts.append(amount)
            else:
                errors.append(answer.message)
                if answer.is_busy or answer.is_cut_off:
                    stopped.wait(_PAUSE_AFTER_ERROR)
            if time.perf_counter() - start >= plan.seconds:
                return

    with ThreadPool(clients) as pool:
        start = time.perf_counter()
        try:
            pool.map(client, range(clients), chunksize=1)
        finally:
            stopped.set()
        taken = time.perf_counter() - start
    count, rate = len(seconds) + len(errors), sum(amounts) / taken
    figures = (None, None) if len(errors) > MOST_ERRORS * count else (rate, Latency.of(seconds))
    return LoadStep(clients, taken, count, dict(Counter(errors)), *figures)


def reason_to_stop(steps: Sequence[LoadStep]) -> str | None:
    if steps[-1].rate is None:
        return "requests began to fail"
    rates = [step.rate or 0 for step in steps]
    earlier, last = rates[:-_FLAT_STEPS], rates[-_FLAT_STEPS:]
    return "throughput stopped growing" if earlier and max(last) < max(earlier) * _GROWTH else None


def climb(send: Send, plan: LoadPlan) -> Iterator[LoadStep]:
    steps = []
    for clients in plan.clients:
        steps.append(run_step(send, clients, plan))
        yield steps[-1]
        if reason_to_stop(steps):
            return


def best_step(steps: Sequence[LoadStep]) -> LoadStep:
    """The fewest clients that reach the peak, since more only wait longer."""
    peak = max(step.rate or 0 for step in steps)
    return next(step for step in steps if (step.rate or 0) * _GROWTH >= peak)
