"""The commands. Each imports what it needs when it runs, so that --help is instant."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from endpoint_handlers.arguments import (
    Bundle,
    DryRun,
    Force,
    Model,
    Models,
    Repo,
    Tokenizer,
    Weights,
)
from endpoint_handlers.bulk import cli as bulk
from endpoint_handlers.console import Failure, complain, say
from endpoint_handlers.live import cli as live
from endpoint_handlers.probe import cli as probe
from endpoint_handlers.project.folders import Folder, find_folder, find_folders

app = typer.Typer(
    help="Try, check, publish and deploy handlers for Hugging Face Inference Endpoints.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for commands in (bulk, probe, live):
    app.add_typer(commands.app)


def _for_each(model: str, work: Callable[[Folder], None], **single: str | None) -> None:
    """Go on past a folder that fails. The `single` options make sense for one folder only."""
    folders = find_folders(model)
    if model != "all":
        return work(folders[0])
    for name, value in single.items():
        if value:
            raise Failure(f"--{name} belongs to one model. Name it.")
    failed = []
    for folder in folders:
        say(f"\n== {folder.name}")
        try:
            work(folder)
        except Failure as failure:
            complain(str(failure))
            failed.append(folder.name)
    if failed:
        raise Failure(f"{len(failed)} of {len(folders)} failed: {', '.join(failed)}")


@app.command()
def smoke(model: Models = "all", weights: Weights = None, tokenizer: Tokenizer = None) -> None:
    """Answer a real sample with small weights, and check the reply."""
    from endpoint_handlers.project import processes

    _for_each(model, lambda folder: processes.smoke(folder, weights), weights=weights)


@app.command()
def serve(
    model: Model,
    weights: Weights = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port on loopback.")] = 8000,
    tokenizer: Tokenizer = None,
) -> None:
    """Run the endpoint on this machine."""
    from endpoint_handlers.project import processes

    processes.serve(find_folder(model), weights, port)


@app.command()
def stage(
    model: Model,
    out: Annotated[Path, Option(metavar="DIR", help="An empty folder, or an earlier stage.")],
    weights: Weights = None,
    bundle: Bundle = False,
    tokenizer: Tokenizer = None,
) -> None:
    """Write the self-contained repo into a folder."""
    from endpoint_handlers.project import staging

    staging.stage(find_folder(model), out, weights, bundle=bundle)


@app.command()
def check(
    model: Models = "all",
    weights: Weights = None,
    bundle: Bundle = False,
    tokenizer: Tokenizer = None,
) -> None:
    """Check the staged repo, and run it as each container would."""
    from endpoint_handlers.check.preflight import check_folder

    _for_each(model, lambda folder: check_folder(folder, weights, bundle=bundle), weights=weights)


@app.command()
def publish(
    model: Models,
    repo: Repo = None,
    weights: Weights = None,
    bundle: Bundle = False,
    dry_run: DryRun = False,
    force: Force = False,
    public: Annotated[bool, Option("--public", help="Let the repo be public.")] = False,
    create_pr: Annotated[bool, Option("--create-pr", help="Open a pull request.")] = False,
    tokenizer: Tokenizer = None,
) -> None:
    """Check, then push to the Hub in one commit.

    Without --weights, a repo keeps the weights it has, and one with none gets the defaults.
    """
    from endpoint_handlers.hub import publishing

    options = publishing.PublishOptions(repo, weights, bundle, dry_run, force, public, create_pr)
    _for_each(model, lambda folder: publishing.publish(folder, options), repo=repo, weights=weights)


@app.command()
def rollback(
    model: Model,
    repo: Repo = None,
    to: Annotated[
        str | None,
        Option(metavar="COMMIT", help="A commit, or `original` for before the first publish."),
    ] = None,
    dry_run: DryRun = False,
    force: Force = False,
) -> None:
    """Undo the last publish, or go back to an earlier one, in a new commit.

    Without --force, it never leaves the repo with no weights.
    """
    from endpoint_handlers.hub.rollback import roll_back

    roll_back(find_folder(model), repo, to, dry_run=dry_run, force=force)


@app.command()
def deploy(
    model: Model,
    repo: Repo = None,
    name: Annotated[str | None, Option(help="The endpoint's name. Default: the repo's.")] = None,
    namespace: Annotated[str | None, Option(help="The account that pays. Default: you.")] = None,
    revision: Annotated[str | None, Option(help="The commit to run. Default: the latest.")] = None,
    region: Annotated[str | None, Option(help="us or eu. Default: us.")] = None,
    instance_type: Annotated[str | None, Option(help="Such as nvidia-l4 or intel-spr.")] = None,
    instance_size: Annotated[str | None, Option(help="Such as x1.")] = None,
    access: Annotated[
        Literal["private", "authenticated", "public"] | None,
        Option(case_sensitive=False, help="Who may call it. Default for a new one: private."),
    ] = None,
    server: Annotated[
        bool, Option("--server", help="Run this project's server, not the default container.")
    ] = False,
    min_replicas: Annotated[int | None, Option(min=0, help="Default: 0, to sleep.")] = None,
    max_replicas: Annotated[int | None, Option(min=1, help="Default: 1.")] = None,
    reset: Annotated[
        bool, Option("--reset", help="Also apply the recommended hardware, container and scaling.")
    ] = False,
    timeout: Annotated[int, Option(min=0, help="Seconds to wait for it to start.")] = 1800,
    yes: Annotated[bool, Option("--yes", help="Accept the cost without being asked.")] = False,
) -> None:
    """Create the endpoint, or move it to the published commit. This costs money."""
    from endpoint_handlers.hub import deploying
    from endpoint_handlers.hub.endpoint_settings import DeployOptions

    options = DeployOptions(
        repo=repo,
        name=name,
        namespace=namespace,
        revision=revision,
        region=region,
        instance_type=instance_type,
        instance_size=instance_size,
        access=access,
        server=server,
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        reset=reset,
        timeout=timeout,
        yes=yes,
    )
    deploying.deploy(find_folder(model), options)


@app.command()
def new(name: Annotated[str, Argument(metavar="NAME", help="Such as my_model.")]) -> None:
    """Start another model folder, in the current one."""
    from endpoint_handlers.project.scaffold import scaffold

    scaffold(name, Path.cwd())


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(arguments, prog_name="endpoint-handlers")
    except (Failure, OSError) as failure:
        complain(str(failure))
        sys.exit(1)
