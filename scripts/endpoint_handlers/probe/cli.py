"""The arguments of `compare` and `load`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from endpoint_handlers.arguments import Model, Tokenizer, Weights
from endpoint_handlers.bulk import arguments
from endpoint_handlers.project.folders import find_folder

app = typer.Typer()

Reports = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A .json or .html report. Repeatable.")
]


@app.command()
def compare(
    model: Model,
    files: arguments.Files,
    url: Annotated[str, Option(metavar="OLD", help="The endpoint that you run today.")],
    against: Annotated[
        str | None, Option(metavar="NEW", help="The other endpoint. Default: this machine.")
    ] = None,
    out: Reports = None,
    overwrite: arguments.Overwrite = False,
    score_tolerance: Annotated[float, Option(min=0, help="How far a score may move.")] = 0.05,
    word_tolerance: Annotated[
        float, Option(min=0, help="The share of a reply's words that may differ.")
    ] = 0.0,
    tolerance: Annotated[
        float, Option(min=0, max=1, help="The share of inputs that may differ by more.")
    ] = 0.0,
    limit: Annotated[int | None, Option(min=1, help="Send only the first inputs.")] = None,
    parameter: arguments.Parameter = None,
    weights: Weights = None,
    tokenizer: Tokenizer = None,
    token: arguments.Token = None,
    against_token: Annotated[
        str | None, Option(envvar="AGAINST_TOKEN", help="The token for --against.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, max=256, help="Inputs in flight.")] = 1,
    wait: arguments.Wait = 900,
    column: arguments.Column = None,
    pair_column: arguments.PairColumn = None,
    sheet: arguments.Sheet = None,
    header: arguments.Header = None,
    quotes: arguments.Quotes = None,
    encoding: arguments.Encoding = None,
) -> None:
    """Send the same inputs to two endpoints, or to one and this machine, and show what differs.

    Exit status 3: they differ by more than the tolerance, or too few inputs were answered.
    """
    from endpoint_handlers.bulk.options import BulkOptions, parse_parameters
    from endpoint_handlers.probe import comparing

    options = BulkOptions(
        parameters=parse_parameters(parameter or []),
        weights=weights,
        url=url,
        token=token,
        concurrency=concurrency,
        wait=wait,
        column=column,
        pair_column=pair_column,
        sheet=sheet,
        header=header,
        quotes=quotes,
        encoding=encoding,
        overwrite=overwrite,
    )
    allowed = comparing.Tolerance(score_tolerance, word_tolerance, tolerance)
    own = comparing.CompareOptions(against, against_token, allowed, limit, out or [])
    raise typer.Exit(comparing.compare(find_folder(model), files, options, own))


@app.command()
def load(
    model: Model,
    url: Annotated[str, Option(help="The endpoint to measure.")],
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE...]", help=f"{arguments.FILES_HELP} Default: the model's sample."),
    ] = None,
    price: Annotated[
        float | None, Option(min=0, metavar="PER_HOUR", help="What the endpoint costs.")
    ] = None,
    out: Reports = None,
    overwrite: arguments.Overwrite = False,
    batch: Annotated[int, Option(min=1, help="Texts in each request.")] = 1,
    seconds: Annotated[float, Option(min=0.1, help="How long each step sends.")] = 10,
    max_clients: Annotated[int, Option(min=1, max=1024, help="At the last step.")] = 64,
    max_requests: Annotated[int, Option(min=1, help="In each step.")] = 5000,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how much it would send.")] = False,
    parameter: arguments.Parameter = None,
    token: arguments.Token = None,
    wait: arguments.Wait = 900,
    column: arguments.Column = None,
    pair_column: arguments.PairColumn = None,
    sheet: arguments.Sheet = None,
    header: arguments.Header = None,
    quotes: arguments.Quotes = None,
    encoding: arguments.Encoding = None,
) -> None:
    """Add clients until throughput stops growing, and show the rate, latency and cost."""
    from endpoint_handlers.bulk.options import BulkOptions, parse_parameters
    from endpoint_handlers.probe import loading

    options = BulkOptions(
        parameters=parse_parameters(parameter or []),
        url=url,
        token=token,
        wait=wait,
        column=column,
        pair_column=pair_column,
        sheet=sheet,
        header=header,
        quotes=quotes,
        encoding=encoding,
        overwrite=overwrite,
    )
    plan = loading.Plan(seconds, max_clients, max_requests)
    own = loading.LoadOptions(plan, batch, price, dry_run, out or [])
    loading.load(find_folder(model), files or [], options, own)
