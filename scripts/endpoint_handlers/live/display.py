"""Print a live session's text as it comes."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from endpoint_handlers.console import say, warn

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")  # a terminal would obey them


@contextlib.contextmanager
def showing(*, as_json: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A line for each turn. A terminal also shows partial text, until the final replaces it."""
    if as_json:
        yield lambda event: say(json.dumps(event, ensure_ascii=False))
        return
    console, partial = Console(), Text(style="dim")
    live = Live(partial, console=console, auto_refresh=False, transient=True)

    def show(event: dict[str, Any]) -> None:
        kind = event["type"].rpartition(".")[2]
        if kind == "delta":
            partial.append(_CONTROLS.sub(" ", event["delta"]))
        elif kind == "created":  # a new session hears the open turn again
            partial.plain = ""
        elif kind in ("completed", "failed"):
            partial.plain = ""
            if kind == "failed":
                warn(f"A turn failed: {event['error']['message']}")
            elif event["transcript"]:
                say(_CONTROLS.sub(" ", event["transcript"]))
        if console.is_terminal:
            live.refresh()

    with live if console.is_terminal else contextlib.nullcontext():
        yield show
