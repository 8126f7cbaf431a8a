"""The `listen` command's arguments."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from endpoint_handlers.client.parameters import parse_parameters

app = typer.Typer()


@app.command()
def listen(
    url: Annotated[str, Option(help="The project's server, such as http://127.0.0.1:8000.")],
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="A recording. Default: raw audio on standard input."),
    ] = None,
    token: Annotated[
        str | None,
        Option(envvar="ENDPOINT_TOKEN", help="Default: your Hub login, on the platform only."),
    ] = None,
    parameter: Annotated[
        list[str] | None,
        Option("--parameter", "-p", metavar="NAME=VALUE", help="Such as language=fr. Repeatable."),
    ] = None,
    format: Annotated[
        Literal["pcm", "pcmu", "pcma"], Option(help="Of standard input. pcm is 16-bit mono.")
    ] = "pcm",
    rate: Annotated[int, Option(min=1, help="Of pcm on standard input, in Hz.")] = 24_000,
    silence: Annotated[int, Option(metavar="MS", help="The pause that ends a turn.")] = 500,
    events: Annotated[bool, Option("--events", help="Print every event, as JSON lines.")] = False,
) -> None:
    """Transcribe speech while it is spoken. A file is sent at its real pace.

    Ctrl-C completes the open turn. Exit status 3: some turns failed.
    """
    from endpoint_handlers.live import client, display, sources

    parameters = parse_parameters(parameter)
    if file is None or str(file) == "-":
        source = sources.standard_input(format, rate)
    else:
        source = sources.recording(file)
    with (
        client.connected(url, token, parameters) as socket,
        display.showing(as_json=events) as show,
    ):
        failures = client.transcribe(socket, source, silence, show)
    raise typer.Exit(3 if failures else 0)
