"""The `listen` command's arguments."""

import typer

app = typer.Typer()
