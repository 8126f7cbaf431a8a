"""The options of `playground`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from endpoint_handlers import arguments


@dataclass(frozen=True, kw_only=True)
class PlaygroundOptions:
    url: Annotated[str, Option(help="The endpoint's address.")]
    token: arguments.EndpointToken = None
