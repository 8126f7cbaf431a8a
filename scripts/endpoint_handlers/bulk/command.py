"""The `run` command: resume, answer each block, record it, and deliver the results."""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.blocks import BlockSender, InputItem, in_blocks, in_order
from endpoint_handlers.bulk.journal import Journal, open_journal
from endpoint_handlers.bulk.options import RunOptions
from endpoint_handlers.bulk.runs import BulkRun, find_inputs
from endpoint_handlers.bulk.speech import SpeechRun
from endpoint_handlers.bulk.texts import TextRun
from endpoint_handlers.client.models import LocalModel, ModelClient
from endpoint_handlers.console import complain, note, stdout_kept_clean
from endpoint_handlers.project.folders import Folder

SOME_FAILED = 3
_PIPE_CLOSED = 141  # as a shell reports SIGPIPE
_SECONDS_BETWEEN_LOGGED_BARS = 10


def _model(folder: Folder, options: RunOptions) -> ModelClient:
    if options.url is None:
        return LocalModel(folder, options.weights)
    from endpoint_handlers.client.remote import RemoteModel

    refuse_options("cannot go with --url: the endpoint has its own.", weights=options.weights)
    return RemoteModel(
        folder, options.url, options.token, concurrency=options.concurrency, wait=options.wait
    )


def _work(bulk: BulkRun, items: Iterator[InputItem], model: ModelClient, journal: Journal) -> None:
    if done := journal.most_items:
        note(f"Resuming after {min(done, bulk.total):,} of {bulk.total:,} {bulk.unit}s")
        bulk.take_all(itertools.islice(items, journal.items), journal.results())
    sample = bulk.folder.sample_inputs()[0]
    sender = BlockSender(model, bulk.parameters, bulk.batch is not None, sample, bulk.to_result)
    blocks = in_blocks(items, bulk.batch or 1)
    for first in blocks:  # the model loads only once a block needs it
        if any(item.ready_result is None for item in first):
            break
        journal.append(results := sender.answer(first))
        bulk.take_all(first, results)
    else:
        return
    model.start()
    pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
    with tqdm(
        total=bulk.total, initial=journal.items, unit=bulk.unit, mininterval=pause, smoothing=0.05
    ) as bar:
        rest = itertools.chain([first], blocks)
        for block, results in in_order(sender.answer, rest, model.concurrency):
            journal.append(results)
            bulk.take_all(block, results)
            bar.update(len(block))


def _resume(bulk: BulkRun, model: ModelClient, journal: Journal) -> Iterator[InputItem]:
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

    require({"input": bulk.fingerprint(), "parameters": bulk.parameters, "model": bulk.folder.name})
    require(model.describe(journal.resumed))  # second, since it may wake an endpoint
    return earlier.with_results(items) if earlier else items


def _carry_out(bulk: BulkRun, model: ModelClient) -> None:
    where = bulk.destination
    with open_journal(where.journal, where.path, restart=bulk.options.restart) as journal:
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


def run(folder: Folder, given: list[str], options: RunOptions) -> int:
    """The exit status."""
    files = find_inputs(folder, list(map(Path, given)), options.table)
    kind = SpeechRun if folder.takes_audio else TextRun
    model, bulk = _model(folder, options), kind(folder, files, options)
    try:
        _carry_out(bulk, model)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains as it exits
        return _PIPE_CLOSED
    if bulk.destination.path:
        note(f"The results are in {bulk.destination.path}")
    if bulk.failed:
        complain(f"{bulk.failed:,} of {bulk.total:,} {bulk.unit}s failed.")
    return SOME_FAILED if bulk.failed else 0
