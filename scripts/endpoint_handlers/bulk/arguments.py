"""The options of the commands that read inputs and send them to a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

FILES_HELP = "Recordings and folders, or txt, csv, tsv, jsonl, xlsx."

Files = Annotated[list[Path], Argument(metavar="FILE...", help=FILES_HELP)]
Parameter = Annotated[
    list[str] | None,
    Option(
        "--parameter",
        "-p",
        metavar="NAME=VALUE",
        help="For the handler. Repeatable. NAME[]=VALUE adds to a list.",
    ),
]
Token = Annotated[
    str | None,
    Option(
        envvar="ENDPOINT_TOKEN", help="For --url. Default: your Hub login, on the platform only."
    ),
]
Wait = Annotated[int, Option(min=0, help="Seconds to wait for a busy endpoint.")]
Column = Annotated[str | None, Option(help="The column to read. Default: text.")]
PairColumn = Annotated[str | None, Option(metavar="NAME", help="The second text of a pair.")]
Sheet = Annotated[str | None, Option(help="Default: the one that has the column.")]
Header = Annotated[
    int | None, Option(min=1, metavar="ROW", help="The header's row, from 1. Default: found.")
]
Quotes = Annotated[
    bool | None,
    Option("--quotes/--no-quotes", help="Whether quotes enclose cells. Default: found."),
]
Encoding = Annotated[str | None, Option(help="Such as cp1252. Default: UTF-8 or UTF-16.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Keep no backup of an output that is replaced.")
]
