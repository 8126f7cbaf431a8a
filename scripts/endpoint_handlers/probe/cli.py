"""The arguments of `compare` and `load`."""

import typer

app = typer.Typer()
