"""The course of any run: resume, answer each block, record it, and deliver the results."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from tqdm import tqdm

from endpoint_handlers.bulk import earlier_runs
from endpoint_handlers.bulk.blocks import Asker, Item, in_blocks, in_order
from endpoint_handlers.bulk.journal import Journal, Result, open_journal
from endpoint_handlers.bulk.notes import note
from endpoint_handlers.bulk.options import Destination
from endpoint_handlers.client.models import Model
from endpoint_handlers.console import complain
from endpoint_handlers.outputs import stdout_kept_clean
from endpoint_handlers.project.folders import Folder

_SECONDS_BETWEEN_LOGGED_BARS = 10


class Job(Protocol):
    unit: str
    total: int
    batch: int | None  # the most items in a request. None sends each by itself, not in a list
    parameters: dict[str, Any]
    sample: Any
    destination: Destination

    def fingerprint(self) -> str: ...

    def items(self) -> Iterable[Item]: ...

    def as_version(self, version: int) -> earlier_runs.Run: ...

    def to_result(self, reply: Any) -> Result: ...

    def take(self, result: Result) -> None:
        """Each item's result in order, as soon as it is known."""

    def deliver(self, results: Iterator[Result]) -> None:
        """The same results again, once there will be no more."""


class _Tally:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.failed = 0

    def add(self, items: Iterable[Item], results: Iterable[Result]) -> None:
        for item, result in zip(items, results, strict=True):
            self._job.take(result)
            if "error" in result:
                self.failed += 1
                with tqdm.external_write_mode(sys.stderr):
                    complain(f"{item.source}{item.place}: {result['error']}")


def _work(job: Job, items: Iterator[Item], model: Model, journal: Journal) -> int:
    tally = _Tally(job)
    if done := journal.most_items:
        note(f"Resuming after {min(done, job.total):,} of {job.total:,} {job.unit}s")
        tally.add(itertools.islice(items, journal.items), journal.results())
    asker = Asker(model, job.parameters, job.batch is not None, job.sample, job.to_result)
    blocks = in_blocks(items, job.batch or 1)
    for first in blocks:  # the model loads only once a block needs it
        if any(item.ready_result is None for item in first):
            break
        journal.append(results := asker.answer(first))
        tally.add(first, results)
    else:
        return tally.failed
    model.start()
    pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
    with tqdm(
        total=job.total, initial=journal.items, unit=job.unit, mininterval=pause, smoothing=0.05
    ) as bar:
        rest = itertools.chain([first], blocks)
        for block, results in in_order(asker.answer, rest, model.concurrency):
            journal.append(results)
            tally.add(block, results)
            bar.update(len(block))
    return tally.failed


def _resume(job: Job, folder: Folder, model: Model, journal: Journal) -> Iterator[Item]:
    """The job's items, once it is sure that the journal is of this same run."""
    items = iter(job.items())
    if not journal.path:
        return items
    facts = {"input": job.fingerprint(), "parameters": job.parameters, "model": folder.name}
    runs = {version: job.as_version(version) for version in journal.earlier_versions}
    journal.describe(facts, {version: run.facts for version, run in runs.items()})
    journal.describe(model.describe(journal.earlier))
    for version, run in reversed(runs.items()):
        items = earlier_runs.with_results(items, run.items, journal.results(version))
    return items


def carry_out(job: Job, folder: Folder, model: Model, *, restart: bool) -> int:
    """The number of items that failed."""
    with open_journal(job.destination.journal, job.destination.path, restart=restart) as journal:
        items = _resume(job, folder, model, journal)
        try:
            with stdout_kept_clean():
                failed = _work(job, items, model, journal)
        except BaseException:
            if journal.items and journal.path:
                note(f"Stopped after {journal.items:,} {job.unit}s. The same command resumes.")
            elif journal.items:
                job.deliver(journal.results())
                note(f"Stopped after {journal.items:,} {job.unit}s. Only --out can resume.")
            raise
        job.deliver(journal.results())
    return failed
