"""The options of `compare` and `load`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from typer import Option

from endpoint_handlers import arguments
from endpoint_handlers.tables.table import TableOptions


@dataclass(frozen=True)
class ReportOptions:
    out: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A .json or .html report. Repeatable.")
    ] = None
    overwrite: arguments.Overwrite = False


@dataclass(frozen=True)
class Tolerance:
    score: Annotated[
        float, Option("--score-tolerance", min=0, help="How far a score may move.")
    ] = 0.05
    words: Annotated[
        float,
        Option("--word-tolerance", min=0, help="The share of a reply's words that may differ."),
    ] = 0.0
    inputs: Annotated[
        float,
        Option("--tolerance", min=0, max=1, help="The share of inputs that may differ by more."),
    ] = 0.0


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    url: Annotated[str, Option(metavar="OLD", help="The endpoint that you run today.")]
    against: Annotated[
        str | None, Option(metavar="NEW", help="The other endpoint. Default: this machine.")
    ] = None
    reports: ReportOptions
    tolerance: Tolerance
    limit: Annotated[int | None, Option(min=1, help="Send only the first inputs.")] = None
    parameter: arguments.Parameter = None
    weights: arguments.WeightsSource = None
    tokenizer: arguments.Tokenizer = None
    token: arguments.EndpointToken = field(default=None, repr=False)
    against_token: Annotated[
        str | None, Option(envvar="AGAINST_TOKEN", help="The token for --against.")
    ] = field(default=None, repr=False)
    concurrency: Annotated[int, Option(min=1, max=256, help="Inputs in flight.")] = 1
    wait: arguments.Wait = arguments.WAIT_SECONDS
    table: TableOptions


@dataclass(frozen=True)
class LoadPlan:
    seconds: Annotated[float, Option(min=0.1, help="How long each step sends.")] = 10
    max_clients: Annotated[int, Option(min=1, max=1024, help="At the last step.")] = 64
    max_requests: Annotated[int, Option(min=1, help="In each step.")] = 5000

    @property
    def clients(self) -> list[int]:
        most = min(self.max_clients, self.max_requests)
        return [*(2**power for power in range((most - 1).bit_length())), most]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    url: Annotated[str, Option(help="The endpoint to measure.")]
    price: Annotated[
        float | None, Option(min=0, metavar="PER_HOUR", help="What the endpoint costs.")
    ] = None
    reports: ReportOptions
    batch: Annotated[int, Option(min=1, help="Texts in each request.")] = 1
    plan: LoadPlan
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how much it would send.")] = False
    parameter: arguments.Parameter = None
    token: arguments.EndpointToken = field(default=None, repr=False)
    wait: arguments.Wait = arguments.WAIT_SECONDS
    table: TableOptions
