"""`run --ray`: Ray Data hands each shard to a worker, which runs it as one machine would."""

import contextlib
import importlib.util
import io
import json
import logging
import os
import pickle
import shutil
import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.cache import content_hash
from endpoint_handlers.bulk.journal import Journal, open_journal
from endpoint_handlers.bulk.model import Model
from endpoint_handlers.bulk.options import RunOptions
from endpoint_handlers.bulk.recordings import with_samples
from endpoint_handlers.bulk.runner import installed_here, make_importable
from endpoint_handlers.bulk.runs import BulkRun, Shard
from endpoint_handlers.bulk.work import carry_out, progress_bar, request_facts
from endpoint_handlers.console import Failure, complain, note, stdout_kept_clean
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.sources import Source

_UNFINISHED = ".resume-shards"  # a folder, with a resume file for each shard that is under way
_REMARKS_SHOWN = 20  # for each shard
_CORES_FOR_A_GPU = 4
_SECONDS_TO_CONNECT = 10


@dataclass(frozen=True)
class Job:
    """What every shard of a run has in common."""

    kind: type[BulkRun]
    folder: Folder
    options: RunOptions
    model: Model
    facts: dict[str, Any]  # the model's, on the driver
    unfinished: Path


class ShardWorker:
    """A Ray actor. It loads the model once, and takes one shard at a time."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __call__(self, row: dict[str, Any]) -> dict[str, str]:
        said, key = io.StringIO(), str(row["key"])
        with contextlib.redirect_stderr(said):
            try:
                report = self._run(key, pickle.loads(row["shard"]))
            except (Failure, OSError) as failure:
                report = {"problem": str(failure)}
        remarks = said.getvalue().splitlines()
        if (more := len(remarks) - _REMARKS_SHOWN) > 0:
            remarks[_REMARKS_SHOWN:] = [f"... and {more:,} more lines"]
        return {"report": json.dumps(report | {"key": key, "remarks": remarks})}

    def _prepare(self) -> dict[str, Any]:
        """The model's example. What fails here would fail for every shard."""
        job = self._job
        if not job.unfinished.is_dir():
            raise Failure(f"A worker cannot see {job.unfinished.parent}. All nodes must share it.")
        if job.model.describe() != job.facts:
            raise Failure("A worker has other weights or settings than this machine.")
        return job.model.example()

    def _run(self, key: str, shard: Shard) -> dict[str, Any]:
        job = self._job
        try:
            make_importable(folder := installed_here(job.folder))
            example = self._prepare()
        except Failure as failure:
            return {"problem": str(failure), "is_fatal": True}
        bulk = job.kind(folder, shard.sources, job.options, shard.outputs)
        bulk.read()
        bulk.expect(example)
        # A worker that Ray has given up on may hold the file for a moment longer.
        path = job.unfinished / f"{key}.resume"
        with open_journal(path, shard.outputs[0], restart=False, wait=True) as journal:
            carry_out(bulk, job.model, journal)
        counts = {"total": bulk.total, "failed": bulk.failed, "answered": bulk.answered}
        return counts | {"outputs": _output_stamps(shard)}


def _output_stamps(shard: Shard) -> list[str | None]:
    """A recording that failed has no output."""
    return [Source.of(file).stamp() if file.exists() else None for file in shard.outputs]


def _key(shard: Shard, job: Job) -> str:
    """It changes with the shard's files, so one that is repaired runs again, and no other."""
    files = [(str(source), source.stamp()) for source in shard.sources]
    model = [job.facts, job.model.spec.parameters, job.model.spec.threshold]
    return content_hash([files, list(map(str, shard.outputs)), model]).hex()[:32]


@contextlib.contextmanager
def local_cluster_settings() -> Iterator[None]:
    """For starting a cluster that listens on loopback and calls nobody. Import Ray inside it."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, 0 means loopback
    # With no dashboard, this server only gathers usage statistics. Even when they are off, it asks
    # each cloud's metadata service where it runs.
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    is_local = address == "local"
    with local_cluster_settings() if is_local else contextlib.nullcontext():
        import ray
        import ray.data

        settings = {"include_dashboard": False} if is_local else {}
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **settings)
        except (OSError, ValueError, RuntimeError) as error:
            raise Failure(f"Could not reach Ray at {address}: {error}") from error
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield ray
    finally:
        ray.shutdown()


def worker_resources(cluster: dict[str, float]) -> tuple[int, int, int]:
    """The cores and the GPUs of each worker, and how many workers the cluster has room for."""
    cores, gpus = int(cluster.get("CPU", 0)), int(cluster.get("GPU", 0))
    device, threads = (os.environ.get(name, "").strip().lower() for name in ("DEVICE", "THREADS"))
    asked = int(threads) if threads.isdecimal() else 0
    if device.startswith("cuda") or (gpus and device != "cpu"):
        each = asked or max(1, min(_CORES_FOR_A_GPU, cores // max(1, gpus)))
        return each, 1, min(gpus, cores // each)
    return asked or 1, 0, cores // (asked or 1)


def _reports(job: Job, shards: dict[str, Shard]) -> Iterator[dict[str, Any]]:
    """A report for each shard, as it ends. Ray gives a lost worker's shard to another."""
    with _connected(str(job.options.ray)) as ray:
        cores, gpus, room = worker_resources(ray.cluster_resources())
        workers = min(job.options.workers or max(1, room), len(shards))
        note(f"Shards: {len(shards):,}. Workers: {workers}, each with CPU={cores} and GPU={gpus}")
        if workers > room:
            note(f"The cluster has room for {room} now. The others start if it grows.")
        pool = ray.data.ActorPoolStrategy(
            min_size=1, max_size=workers, initial_size=workers, max_tasks_in_flight_per_actor=1
        )
        rows = [{"key": key, "shard": pickle.dumps(shard)} for key, shard in shards.items()]
        reports = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            ShardWorker,
            fn_constructor_args=(job,),
            compute=pool,
            num_cpus=cores,
            num_gpus=gpus,
            runtime_env={"env_vars": {"THREADS": str(cores)}},
        )
        try:
            for batch in reports.iter_batches(batch_size=None, prefetch_batches=0):
                yield from map(json.loads, batch["report"])
        except ray.exceptions.RayError as error:
            raise Failure(f"Ray stopped the run: {error}") from error


def _try_address(address: str) -> None:
    """Ray would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in host or not (host and port.isdecimal() and int(port) < 2**16):
        raise Failure("--ray must be auto, local, or the head node's HOST:PORT.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
    except OSError as error:
        raise Failure(f"Could not reach Ray at {address}: {error}") from error


def check_ray(bulk: BulkRun) -> None:
    options = bulk.options
    local = {"url": options.url, "truth": options.truth, "references": options.references}
    refuse_options("cannot go with --ray.", **local)
    if not bulk.destination.is_folder:
        raise Failure("--ray writes a file for each input. Give --out a folder.")
    if any(source.pipe for source in bulk.given):
        raise Failure("--ray needs files that every node can read, and not a pipe.")
    if options.ray not in ("auto", "local"):
        _try_address(str(options.ray))
    if not importlib.util.find_spec("ray"):
        raise Failure("--ray needs Ray. Run: pip install 'endpoint-handlers[ray]'")


def _job(bulk: BulkRun, model: Model, out: Path) -> Job:
    """A worker starts in another folder, so no path may be relative."""
    parameters = with_samples(bulk.given_parameters).items()
    typed = [f"{name}={json.dumps(value)}" for name, value in parameters]
    options = replace(
        bulk.options, out=f"{out}/", parameter=typed, cache=model.spec.cache, token=None
    )
    with model:
        return Job(type(bulk), bulk.folder, options, model, model.describe(), out / _UNFINISHED)


def _finish(bulk: BulkRun, job: Job, shards: dict[str, Shard], journal: Journal) -> None:
    done = {
        report["key"]: report
        for report in journal.results()
        if report["key"] in shards and report["outputs"] == _output_stamps(shards[report["key"]])
    }
    if done:
        note(f"Resuming after {len(done):,} of {len(shards):,} shards")
    left = {key: shard for key, shard in shards.items() if key not in done}
    with (
        stdout_kept_clean(),
        progress_bar(len(shards), len(done), "shard") as bar,
        contextlib.closing(_reports(job, left)) as reports,  # type: ignore[type-var]
    ):
        for report in reports if left else ():
            for remark in report.pop("remarks"):
                note(remark)
            if report.get("is_fatal"):
                raise Failure(report["problem"])
            if "problem" in report:
                complain(report["problem"])
            else:
                journal.append([report])
                done[report["key"]] = report
            bar.update()
    if missing := len(shards) - len(done):
        raise Failure(f"{missing:,} of {len(shards):,} shards have no output.")
    bulk.total, bulk.failed, bulk.answered = (
        sum(report[name] for report in done.values()) for name in ("total", "failed", "answered")
    )


def carry_out_on_ray(bulk: BulkRun, model: Model, journal: Journal) -> None:
    """The journal has an item for each shard that is whole."""
    assert bulk.destination.path
    options, planned = bulk.options, bulk.shards()
    job = _job(bulk, model, bulk.destination.path.absolute())
    # A finished shard is not written again, so its layout must stay too.
    layout = [options.each, options.keep, options.excel, options.decimal_comma, vars(options.table)]
    journal.describe({"use_of_ray": True, "options": layout} | request_facts(bulk) | job.facts)
    shards = {_key(shard, job): shard for shard in planned}
    if options.restart:
        shutil.rmtree(job.unfinished, ignore_errors=True)
    job.unfinished.mkdir(exist_ok=True)
    try:
        _finish(bulk, job, shards, journal)
    except BaseException:
        if journal.items:
            note("The same command resumes, and leaves the finished shards as they are.")
        with contextlib.suppress(OSError):
            job.unfinished.rmdir()  # if it is empty
        raise
    shutil.rmtree(job.unfinished, ignore_errors=True)
