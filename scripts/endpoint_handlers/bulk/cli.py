"""The `run` command's arguments."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from endpoint_handlers.arguments import Model, Weights
from endpoint_handlers.project.folders import find_folder

app = typer.Typer()


@app.command()
def run(
    model: Model,
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Recordings and folders, or txt, csv, tsv, jsonl, xlsx."),
    ],
    out: Annotated[
        str | None, Option(metavar="PATH", help="A file or a folder. Default: standard output.")
    ] = None,
    format: Annotated[
        str | None, Option(help="csv, tsv, jsonl or xlsx. For speech, also txt, json, srt or vtt.")
    ] = None,
    parameter: Annotated[
        list[str] | None,
        Option("--parameter", "-p", metavar="NAME=VALUE", help="For the handler. Repeatable."),
    ] = None,
    weights: Weights = None,
    url: Annotated[str | None, Option(help="An endpoint, in place of this machine.")] = None,
    token: Annotated[
        str | None, Option(envvar="ENDPOINT_TOKEN", help="For --url. Default: your Hub login.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, max=256, help="Requests in flight to --url.")] = 4,
    wait: Annotated[int, Option(min=0, help="Seconds to wait for a busy endpoint.")] = 900,
    column: Annotated[str | None, Option(help="The column to read. Default: text.")] = None,
    sheet: Annotated[str | None, Option(help="Default: the one that has the column.")] = None,
    encoding: Annotated[str | None, Option(help="Such as cp1251. Default: detected.")] = None,
    references: Annotated[
        Path | None, Option(help="True transcripts, for the word error rate: a table or a folder.")
    ] = None,
    restart: Annotated[bool, Option("--restart", help="Discard an interrupted run.")] = False,
) -> None:
    """Transcribe recordings, or add the model's results to a table.

    With --out, the same command resumes an interrupted run. Exit status 3: some items failed.
    """
    from endpoint_handlers.bulk import command, options

    parameters = options.parse_parameters(parameter or [])
    source = (weights, url, token, concurrency, wait)
    chosen = options.BulkOptions(
        out, format, parameters, *source, column, sheet, encoding, references, restart
    )
    raise typer.Exit(command.run(find_folder(model), files, chosen))
