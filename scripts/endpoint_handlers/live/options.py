"""The options of `listen`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option

from endpoint_handlers import arguments


@dataclass(frozen=True, kw_only=True)
class ListenOptions:
    url: Annotated[str, Option(help="The project's server, such as http://127.0.0.1:8000.")]
    token: arguments.EndpointToken = None
    parameter: arguments.Parameter = None
    format: Annotated[
        Literal["pcm", "pcmu", "pcma"], Option(help="Of standard input. pcm is 16-bit mono.")
    ] = "pcm"
    rate: Annotated[int, Option(min=1, help="Of pcm on standard input, in Hz.")] = 24_000
    silence: Annotated[int, Option(metavar="MS", help="The pause that ends a turn.")] = 500
    events: Annotated[bool, Option("--events", help="Print every event, as JSON lines.")] = False
    wait: arguments.Wait = arguments.WAIT_SECONDS
