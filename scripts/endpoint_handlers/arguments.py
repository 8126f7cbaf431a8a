"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A model folder's name or path.")]
Models = Annotated[str, Argument(metavar="MODEL", help="A model folder's name or path, or all.")]
Weights = Annotated[
    str | None, Option(metavar="ID_OR_PATH", help="A Hub repo, a folder or a checkpoint file.")
]
Repo = Annotated[
    str | None, Option(metavar="OWNER/NAME", help="The Hub repo. Default: <you>/<MODEL>.")
]
Bundle = Annotated[bool, Option("--bundle", help="Include the base models that the weights name.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would change, and write nothing.")]
Force = Annotated[bool, Option("--force", help="Also replace files that no publish wrote.")]
