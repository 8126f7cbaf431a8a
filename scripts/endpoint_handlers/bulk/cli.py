"""The `run` command's arguments."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from endpoint_handlers.arguments import Model, Tokenizer, Weights
from endpoint_handlers.bulk import arguments
from endpoint_handlers.project.folders import find_folder

app = typer.Typer()


@app.command()
def run(
    model: Model,
    files: arguments.Files,
    out: Annotated[
        str | None, Option(metavar="PATH", help="A file or a folder. Default: standard output.")
    ] = None,
    format: Annotated[
        str | None, Option(help="csv, tsv, jsonl or xlsx. For speech, also txt, json, srt or vtt.")
    ] = None,
    each: Annotated[
        Literal["sentence", "segment"] | None,
        Option(case_sensitive=False, help="A row for each sentence, or each timed segment."),
    ] = None,
    excel: Annotated[bool, Option("--excel", help="CSV that opens by a double click.")] = False,
    decimal_comma: Annotated[
        bool | None,
        Option(
            "--decimal-comma/--decimal-point",
            help="For --excel: 0,5 and semicolons. Default: if the input has semicolons.",
        ),
    ] = None,
    parameter: arguments.Parameter = None,
    weights: Weights = None,
    tokenizer: Tokenizer = None,
    url: Annotated[str | None, Option(help="An endpoint, in place of this machine.")] = None,
    token: arguments.Token = None,
    concurrency: Annotated[int, Option(min=1, max=256, help="Requests in flight to --url.")] = 4,
    wait: arguments.Wait = 900,
    column: arguments.Column = None,
    pair_column: arguments.PairColumn = None,
    sheet: arguments.Sheet = None,
    header: arguments.Header = None,
    quotes: arguments.Quotes = None,
    encoding: arguments.Encoding = None,
    truth: Annotated[
        str | None, Option(metavar="NAME", help="The column of true labels, for accuracy and F1.")
    ] = None,
    references: Annotated[
        Path | None, Option(help="True transcripts, for the word error rate: a table or a folder.")
    ] = None,
    overwrite: arguments.Overwrite = False,
    restart: Annotated[bool, Option("--restart", help="Discard an interrupted run.")] = False,
) -> None:
    """Transcribe recordings, or add the model's results to a table.

    With --out, the same command resumes an interrupted run. Exit status 3: some items failed.
    """
    from endpoint_handlers.bulk import command, options

    chosen = options.BulkOptions(
        out=out,
        format=format,
        each=each,
        excel=excel,
        decimal_comma=decimal_comma,
        parameters=options.parse_parameters(parameter or []),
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
        truth=truth,
        references=references,
        overwrite=overwrite,
        restart=restart,
    )
    raise typer.Exit(command.run(find_folder(model), files, chosen))
