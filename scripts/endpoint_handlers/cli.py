"""The commands. Each imports what it needs when it runs, so that --help is instant."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from endpoint_handlers import arguments
from endpoint_handlers.arguments import with_option_groups
from endpoint_handlers.bulk.options import RunOptions
from endpoint_handlers.console import Failure, complain, say, say_json, stdout_kept_clean
from endpoint_handlers.hub.options import DeployOptions, PublishOptions
from endpoint_handlers.live.options import ListenOptions
from endpoint_handlers.playground.options import PlaygroundOptions
from endpoint_handlers.probe.options import CompareOptions, LoadOptions
from endpoint_handlers.project.folders import (
    Folder,
    all_folders,
    find_folder,
    installed_root,
    source_commit,
)
from endpoint_handlers.signals import unwinding_on_signals
from endpoint_handlers.tables.formats import INPUT_FORMATS

app = typer.Typer(
    help="Try, check, publish and deploy handlers for Hugging Face Inference Endpoints.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

_FILES = f"Recordings and folders, or {', '.join(INPUT_FORMATS)}."
FilesArgument = Annotated[list[Path], Argument(metavar="FILE...", help=_FILES)]
_SOURCES = f"{_FILES} Also a glob, an address such as s3://bucket/shards, or - for standard input."
SourcesArgument = Annotated[list[str], Argument(metavar="FILE...", help=_SOURCES)]


Report = dict[str, Any]


def _for_each(
    model: str,
    work: Callable[[Folder], Report | None],
    *,
    as_json: bool = False,
    **single: str | None,
) -> list[Report]:
    """With `all`, go on past a folder that fails, and refuse the options in `single`."""
    if model != "all":
        return [_for_one(model, work, as_json=as_json)]
    given = {name: value for name, value in single.items() if value}
    arguments.refuse_options("belongs to one model. Name it.", **given)
    reports = []
    with stdout_kept_clean() if as_json else contextlib.nullcontext():
        for folder in all_folders():
            say(f"\n== {folder.name}")
            try:
                reports.append({"model": folder.name} | (work(folder) or {}))
            except Failure as failure:
                complain(str(failure))
                reports.append({"model": folder.name, "error": str(failure)})
    if as_json:
        say_json({"repos": reports})
    if failed := [report["model"] for report in reports if "error" in report]:
        raise Failure(f"{len(failed)} of {len(reports)} failed: {', '.join(failed)}")
    return reports


def _for_one(model: str, work: Callable[[Folder], Report | None], *, as_json: bool) -> Report:
    try:
        with stdout_kept_clean() if as_json else contextlib.nullcontext():
            folder = find_folder(model)
            report = {"model": folder.name} | (work(folder) or {})
    except (Failure, OSError) as failure:
        if as_json:
            say_json({"model": model, "error": str(failure)})
        raise
    if as_json:
        say_json(report)
    return report


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        commit = source_commit(installed_root()) or "unknown"
        say(f"endpoint-handlers {version('endpoint-handlers')} (commit {commit})")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        Option("--version", callback=_show_version, help="Show the version and source commit."),
    ] = False,
) -> None:
    pass


@app.command()
def smoke(
    model: arguments.ModelsArgument = "all",
    weights: arguments.WeightsSource = None,
    tokenizer: arguments.Tokenizer = None,
) -> None:
    """Answer a real sample with small weights, and check the reply."""
    from endpoint_handlers.project import processes

    _for_each(model, lambda folder: processes.smoke(folder, weights), weights=weights)


@app.command()
def serve(
    model: arguments.ModelArgument,
    weights: arguments.WeightsSource = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port on loopback.")] = 8000,
    tokenizer: arguments.Tokenizer = None,
) -> None:
    """Run the endpoint on this machine."""
    from endpoint_handlers.project import processes

    processes.serve(find_folder(model), weights, port)


@app.command()
def stage(
    model: arguments.ModelArgument,
    out: Annotated[Path, Option(metavar="DIR", help="An empty folder, or an earlier stage.")],
    weights: arguments.WeightsSource = None,
    bundle: arguments.Bundle = False,
    tokenizer: arguments.Tokenizer = None,
) -> None:
    """Write the self-contained repo into a folder."""
    from endpoint_handlers.project import staging

    staging.stage(find_folder(model), out, weights, bundle=bundle)


@app.command()
def check(
    model: arguments.ModelsArgument = "all",
    weights: arguments.WeightsSource = None,
    bundle: arguments.Bundle = False,
    tokenizer: arguments.Tokenizer = None,
) -> None:
    """Check the staged repo, and run it as each container would."""
    from endpoint_handlers.check.preflight import check_folder

    _for_each(model, lambda folder: check_folder(folder, weights, bundle=bundle), weights=weights)


@app.command()
@with_option_groups
def publish(
    model: arguments.ModelsArgument, options: PublishOptions, as_json: arguments.Json = False
) -> None:
    """Check, then push to the Hub in one commit.

    Without --weights, a repo keeps the weights it has, and one with none gets the defaults.
    """
    from endpoint_handlers.hub import publishing

    _for_each(
        model,
        lambda folder: publishing.publish(folder, options),
        as_json=as_json,
        repo=options.repo,
        weights=options.weights,
    )


@app.command()
def status(
    model: arguments.ModelsArgument = "all",
    repo: arguments.Repo = None,
    as_json: arguments.Json = False,
) -> None:
    """Show whether publishing would change each repo, and its recent publishes. No model runs.

    Exit status 1: a repo is stale, or could not be read.
    """
    from endpoint_handlers.hub.status import status

    reports = _for_each(model, lambda folder: status(folder, repo), as_json=as_json, repo=repo)
    raise typer.Exit(int(any(report["stale"] for report in reports)))


@app.command()
def rollback(
    model: arguments.ModelArgument,
    repo: arguments.Repo = None,
    to: Annotated[
        str | None,
        Option(metavar="COMMIT", help="A commit, or `original` for before the first publish."),
    ] = None,
    dry_run: arguments.DryRun = False,
    force: arguments.Force = False,
    as_json: arguments.Json = False,
) -> None:
    """Undo the last publish, or go back to an earlier one, in a new commit.

    Without --force, it never leaves the repo with no weights.
    """
    from endpoint_handlers.hub.rollback import roll_back

    _for_one(
        model,
        lambda folder: roll_back(folder, repo, to, dry_run=dry_run, force=force),
        as_json=as_json,
    )


@app.command()
@with_option_groups
def deploy(
    model: arguments.ModelArgument, options: DeployOptions, as_json: arguments.Json = False
) -> None:
    """Create the endpoint, or move it to the published commit. This costs money."""
    from endpoint_handlers.hub import deploying

    _for_one(model, lambda folder: deploying.deploy(folder, options), as_json=as_json)


@app.command()
def new(name: Annotated[str, Argument(metavar="NAME", help="Such as my_model.")]) -> None:
    """Start another model folder, in the current one."""
    from endpoint_handlers.project.scaffold import scaffold

    scaffold(name, Path.cwd())


@app.command()
@with_option_groups
def run(model: arguments.ModelArgument, files: SourcesArgument, options: RunOptions) -> None:
    """Transcribe recordings, or add the model's results to a table.

    With --out, the same command resumes an interrupted run. Exit status 3: some items failed.
    """
    from endpoint_handlers.bulk import command

    raise typer.Exit(command.run(find_folder(model), files, options))


@app.command()
@with_option_groups
def compare(model: arguments.ModelArgument, files: FilesArgument, options: CompareOptions) -> None:
    """Send the same inputs to two endpoints, or to one and this machine, and show what differs.

    Exit status 3: they differ by more than the tolerance, or too few inputs were answered.
    """
    from endpoint_handlers.probe import comparing

    raise typer.Exit(comparing.compare(find_folder(model), files, options))


@app.command()
@with_option_groups
def load(
    model: arguments.ModelArgument,
    options: LoadOptions,
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE...]", help=f"{_FILES} Default: the model's sample."),
    ] = None,
) -> None:
    """Add clients until throughput stops growing, and show the rate, latency and cost."""
    from endpoint_handlers.probe import loading

    loading.load(find_folder(model), files or [], options)


@app.command()
@with_option_groups
def listen(
    options: ListenOptions,
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="A recording. Default: raw audio on standard input."),
    ] = None,
) -> None:
    """Transcribe speech while it is spoken. A file is sent at its real pace.

    Ctrl-C completes the open turn. Exit status 3: some turns failed.
    """
    from endpoint_handlers.live import command

    raise typer.Exit(command.listen(file, options))


@app.command()
@with_option_groups
def playground(options: PlaygroundOptions) -> None:
    """Open a private endpoint's playground: serve it on loopback, and add the token."""
    from endpoint_handlers.playground import proxy

    proxy.serve(options)


def main(command_line: list[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with unwinding_on_signals():
            app(command_line, prog_name="endpoint-handlers")
    except (Failure, OSError) as failure:
        complain(str(failure))
        sys.exit(1)
