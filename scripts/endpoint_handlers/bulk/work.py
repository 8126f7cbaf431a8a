"""Carry out a run in this process: resume, answer each block, record it, and deliver."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from endpoint_handlers.bulk.blocks import InputItem, in_blocks, in_order
from endpoint_handlers.bulk.journal import ItemResult, Journal
from endpoint_handlers.bulk.model import Model
from endpoint_handlers.bulk.runs import BulkRun
from endpoint_handlers.console import note, stdout_kept_clean

_SECONDS_BETWEEN_LOGGED_BARS = 10


def progress_bar(total: int, done: int, unit: str, *, shown: bool = True) -> "tqdm[Any]":
    pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
    return tqdm(
        total=total, initial=done, unit=unit, mininterval=pause, smoothing=0.05, disable=not shown
    )


def _work(bulk: BulkRun, items: Iterator[InputItem], model: Model, journal: Journal) -> None:
    def record(block: list[InputItem], results: list[ItemResult]) -> None:
        for result in results:
            if result and "error" not in result:
                bulk.check(result)
        journal.append(results)
        bulk.take_all(block, results)

    if done := journal.most_items:
        note(f"Resuming after {min(done, bulk.total):,} of {bulk.total:,} {bulk.unit}s")
        bulk.take_all(itertools.islice(items, journal.items), journal.results())
    blocks = in_blocks(items, model.spec.batch or 1)
    for first in blocks:  # the model loads only once a block needs it
        if any(item.ready_result is None for item in first):
            break
        record(first, model.answer(first))
    else:
        return
    if not model.spec.cache:  # which may hold every answer
        model.start()
    with progress_bar(bulk.total, journal.items, bulk.unit, shown=not bulk.is_shard) as bar:
        rest = itertools.chain([first], blocks)
        for block, results in in_order(model.answer, rest, model.spec.concurrency):
            record(block, results)
            bar.update(len(block))


def request_facts(bulk: BulkRun) -> dict[str, Any]:
    threshold = bulk.options.threshold
    return {"parameters": bulk.parameters, "model": bulk.folder.name, "threshold": threshold}


def _resume(bulk: BulkRun, model: Model, journal: Journal) -> Iterator[InputItem]:
    """The items, once it is sure that the journal is of this same run."""
    items, earlier = iter(bulk.items()), None
    if not journal.path:
        return items
    if journal.earlier:
        from endpoint_handlers.bulk.earlier_runs import EarlierRuns  # it loads openpyxl

        earlier = EarlierRuns(bulk, journal)

    def require(facts: dict[str, Any]) -> None:
        if earlier:
            earlier.require(facts)
        journal.describe(facts)

    require({"input": bulk.fingerprint()} | request_facts(bulk))
    require(model.describe(journal.resumed))  # second, since it may wake an endpoint
    return earlier.with_results(items) if earlier else items


def carry_out(bulk: BulkRun, model: Model, journal: Journal) -> None:
    items = _resume(bulk, model, journal)
    try:
        with stdout_kept_clean():
            _work(bulk, items, model, journal)
    except BaseException:
        if journal.items and journal.path:
            note(f"Stopped after {journal.items:,} {bulk.unit}s. The same command resumes.")
        elif journal.items:
            bulk.deliver(journal.results())
            note(f"Stopped after {journal.items:,} {bulk.unit}s. Only --out can resume.")
        raise
    bulk.deliver(journal.results())
