"""The options of `publish` and `deploy`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option

from endpoint_handlers import arguments


@dataclass(frozen=True, kw_only=True)
class PublishOptions:
    repo: arguments.Repo = None
    weights: arguments.WeightsSource = None
    bundle: arguments.Bundle = False
    dry_run: arguments.DryRun = False
    force: arguments.Force = False
    public: Annotated[bool, Option("--public", help="Let the repo be public.")] = False
    create_pr: Annotated[bool, Option("--create-pr", help="Open a pull request.")] = False
    tokenizer: arguments.Tokenizer = None


@dataclass(frozen=True, kw_only=True)
class DeployOptions:
    repo: arguments.Repo = None
    name: Annotated[str | None, Option(help="The endpoint's name. Default: the repo's.")] = None
    namespace: Annotated[str | None, Option(help="The account that pays. Default: you.")] = None
    revision: Annotated[str | None, Option(help="The commit to run. Default: the latest.")] = None
    region: Annotated[str | None, Option(help="us or eu. Default: us.")] = None
    instance_type: Annotated[str | None, Option(help="Such as nvidia-l4 or intel-spr.")] = None
    instance_size: Annotated[str | None, Option(help="Such as x1.")] = None
    access: Annotated[
        Literal["private", "authenticated", "public"] | None,
        Option(case_sensitive=False, help="Who may call it. Default for a new one: private."),
    ] = None
    server: Annotated[
        bool, Option("--server", help="Run this project's server, not the default container.")
    ] = False
    min_replicas: Annotated[int | None, Option(min=0, help="Default: 0, to sleep.")] = None
    max_replicas: Annotated[int | None, Option(min=1, help="Default: 1.")] = None
    scale_on: Annotated[
        Literal["pending", "hardware"] | None,
        Option(case_sensitive=False, help="Add replicas by pending requests, or by hardware use."),
    ] = None
    scale_threshold: Annotated[
        float | None, Option(help="Pending requests a replica, or percent of the hardware.")
    ] = None
    idle_minutes: Annotated[
        int | None, Option(min=1, help="Before it scales to zero. Default: 15.")
    ] = None
    env: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Set a setting. Repeatable.")
    ] = None
    secret: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Set a secret, from this shell's environment. Repeatable."),
    ] = None
    unset: Annotated[
        list[str] | None, Option(metavar="NAME", help="Remove a setting or a secret. Repeatable.")
    ] = None
    reset: Annotated[
        bool, Option("--reset", help="Also apply the recommended hardware, container and scaling.")
    ] = False
    dry_run: arguments.DryRun = False
    force: Annotated[
        bool, Option("--force", help="Go on although a setting or the memory looks wrong.")
    ] = False
    timeout: Annotated[int, Option(min=0, help="Seconds to wait for it to start.")] = 1800
    yes: Annotated[bool, Option("--yes", help="Accept the cost without being asked.")] = False
