"""The options of `playground`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from endpoint_handlers import arguments


@dataclass(frozen=True, kw_only=True)
class PlaygroundOptions:
    url: Annotated[str, Option(help="The endpoint's address.")]
    token: arguments.EndpointToken = None
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1. 0 takes a free one.")] = 0
    browser: Annotated[bool, Option(help="Open the page, when run from a terminal.")] = True
    wait: arguments.Wait = arguments.WAIT_SECONDS
