"""The `run` command: choose the kind of run and where it runs, and report how it ended."""

import os
from dataclasses import replace

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.inputs import are_tables, find_tables
from endpoint_handlers.bulk.journal import open_journal
from endpoint_handlers.bulk.kept_pieces import pieces_beside
from endpoint_handlers.bulk.model import Model
from endpoint_handlers.bulk.options import RunOptions
from endpoint_handlers.bulk.runner import make_importable
from endpoint_handlers.bulk.runs import BulkRun
from endpoint_handlers.bulk.speech import SpeechRun
from endpoint_handlers.bulk.table_runs import RecordingTableRun, TextRun
from endpoint_handlers.bulk.work import carry_out
from endpoint_handlers.console import complain, note
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.sources import Source, found_sources

SOME_FAILED = 3
_PIPE_CLOSED = 141  # as a shell reports SIGPIPE


def _plan(folder: Folder, sources: list[Source], options: RunOptions) -> BulkRun:
    make_importable(folder)
    if not folder.takes_audio:
        return TextRun(folder, find_tables(sources, options.out), options)
    if are_tables(sources):
        return RecordingTableRun(folder, find_tables(sources, options.out), options)
    return SpeechRun(folder, sources, options)


def _carry_out(bulk: BulkRun) -> None:
    options, where = bulk.options, bulk.destination
    if options.url is not None:
        refuse_options("cannot go with --url: the endpoint has its own.", weights=options.weights)
    model = Model(
        bulk.folder,
        options.weights,
        url=options.url,
        token=options.token,
        parameters=bulk.parameters,
        threshold=options.threshold,
        cache=options.cache,
        concurrency=options.concurrency,
        wait=options.wait,
        in_process=not options.ray,
    )
    if options.ray:
        from endpoint_handlers.bulk.cluster import carry_out_on_ray, check_ray

        check_ray(bulk)
    else:
        refuse_options("needs --ray.", workers=options.workers)
        bulk.read()
    is_remote_speech = options.url and bulk.folder.takes_audio
    with (
        model,
        open_journal(where.journal, where.path, restart=options.restart) as journal,
        pieces_beside(
            where.journal if is_remote_speech else None, restart=options.restart
        ) as pieces,
    ):
        model.spec = replace(model.spec, pieces=pieces)
        (carry_out_on_ray if options.ray else carry_out)(bulk, model, journal)


def run(folder: Folder, given: list[str], options: RunOptions) -> int:
    """The exit status."""
    with found_sources(given, options.checked_input_format) as sources:
        bulk = _plan(folder, sources, options)
        try:
            _carry_out(bulk)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains as it exits
            return _PIPE_CLOSED
    if bulk.destination.path and bulk.answered:
        note(f"The results are in {bulk.destination.path}")
    if bulk.failed:
        complain(f"{bulk.failed:,} of {bulk.total:,} {bulk.unit}s failed.")
    return SOME_FAILED if bulk.failed else 0
