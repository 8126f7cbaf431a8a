"""The `run` command."""

import os
import sys
from pathlib import Path

from endpoint_handlers.bulk.job import Job, carry_out
from endpoint_handlers.bulk.notes import note
from endpoint_handlers.bulk.options import BulkOptions
from endpoint_handlers.client.models import LocalModel, Model
from endpoint_handlers.console import Failure, complain
from endpoint_handlers.project.folders import MANIFEST, Folder
from endpoint_handlers.signals import unwinding_on_signals

SOME_FAILED = 3
_PIPE_CLOSED = 141  # as a shell reports SIGPIPE


def _batch(folder: Folder) -> int | None:
    batch = folder.table("run").get("batch")
    if batch is not None and (type(batch) is not int or batch < 1):
        raise Failure(f"`batch` under [run] in {folder.path / MANIFEST} must be 1 or more.")
    return batch


def takes_audio(folder: Folder) -> bool:
    return "audio" in folder.table("smoke")


def prepare(folder: Folder, files: list[Path]) -> list[Path]:
    """Make the folder's modules importable, and find the files."""
    # A staged folder has its own shared/, and one outside the checkout has none beside it.
    sys.path[:0] = [str(path) for path in (folder.path, folder.root) if str(path) not in sys.path]
    files = [file.expanduser() for file in files]
    if missing := [str(file) for file in files if not file.exists()]:
        raise Failure(f"There is no file {', '.join(missing)}.")
    return files


def refuse_other_kind(folder: Folder, options: BulkOptions) -> None:
    if takes_audio(folder):
        only_text = ("column", "pair_column", "truth")
        options.refuse(f"is for text, and {folder.name} takes recordings.", *only_text)
    else:
        options.refuse(f"is for speech, and {folder.name} takes text.", "references")


def _job(folder: Folder, files: list[Path], options: BulkOptions) -> Job:
    refuse_other_kind(folder, options)
    if takes_audio(folder):
        from endpoint_handlers.bulk.speech import SpeechJob

        # The default container may refuse a list of recordings.
        return SpeechJob(folder, files, options, None if options.url else _batch(folder))
    from endpoint_handlers.bulk.texts import TextJob

    return TextJob(folder, files, options, _batch(folder))


def _model(folder: Folder, options: BulkOptions) -> Model:
    if options.url is None:
        return LocalModel(folder, options.weights)
    from endpoint_handlers.client.remote import RemoteModel

    options.refuse("cannot go with --url: the endpoint has its own.", "weights")
    return RemoteModel(folder, options)


@unwinding_on_signals()
def run(folder: Folder, files: list[Path], options: BulkOptions) -> int:
    """The exit status."""
    files = prepare(folder, files)
    model, job = _model(folder, options), _job(folder, files, options)
    try:
        failed = carry_out(job, folder, model, restart=options.restart)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains as it exits
        return _PIPE_CLOSED
    if job.destination.path:
        note(f"The results are in {job.destination.path}")
    if failed:
        complain(f"{failed:,} of {job.total:,} {job.unit}s failed.")
    return SOME_FAILED if failed else 0
