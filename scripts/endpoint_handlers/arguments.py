"""The arguments and options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def _export_tokenizer(source: str | None) -> str | None:
    """Handlers read TOKENIZER, and every process that a command starts inherits it."""
    if source:
        path = Path(source).expanduser()
        source = os.environ["TOKENIZER"] = str(path.absolute()) if path.exists() else source
    return source


Model = Annotated[str, Argument(metavar="MODEL", help="A model folder's name or path.")]
Models = Annotated[str, Argument(metavar="MODEL", help="A model folder's name or path, or all.")]
Weights = Annotated[
    str | None,
    Option(metavar="ID_OR_PATH", help="A Hub repo, a folder, an adapter or a checkpoint file."),
]
Tokenizer = Annotated[
    str | None,
    Option(
        metavar="ID_OR_PATH",
        envvar="TOKENIZER",
        callback=_export_tokenizer,
        help="A Hub repo or a folder with the tokenizer, for weights that have none.",
    ),
]
Repo = Annotated[
    str | None, Option(metavar="OWNER/NAME", help="The Hub repo. Default: <you>/<MODEL>.")
]
Bundle = Annotated[bool, Option("--bundle", help="Include the base models and the speaker models.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would change, and write nothing.")]
Force = Annotated[bool, Option("--force", help="Also replace files that no publish wrote.")]
