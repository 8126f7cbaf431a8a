"""A request's parameters, as typed after -p."""

import json
from collections.abc import Iterable
from typing import Any

from endpoint_handlers.console import Failure, warn

SPLIT = "split_sentences"

_OFF = ("none", "false", "0", "no", "off", "", "[]")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def parse_parameters(pairs: Iterable[str] | None) -> dict[str, Any]:
    """A value is JSON, or else text. Each `name[]=text` adds to a list, as in a form."""
    parameters: dict[str, Any] = {}
    for pair in pairs or ():
        typed, equals, value = pair.partition("=")
        name = typed.strip().removesuffix("[]")
        if not (name and equals):
            raise Failure(f"Write a parameter as NAME=VALUE, not {pair!r}.")
        if typed.strip().endswith("[]"):
            earlier = parameters.get(name, [])
            parameters[name] = [*(earlier if isinstance(earlier, list) else [earlier]), value]
            continue
        if name in parameters:
            warn(f"Only the last -p {name} counts. For a list, repeat -p '{name}[]=VALUE'.")
        parameters[name] = _json_or_text(value)
    return parameters


def is_on(parameters: dict[str, Any], name: str) -> bool:
    """Whether a parameter is given, and is not a way of writing false."""
    return str(parameters.get(name)).strip().lower() not in _OFF


def form_fields(parameters: dict[str, Any]) -> dict[str, Any]:
    """In a form or a query, a list's name ends in []."""
    return {f"{name}[]" if isinstance(x, list) else name: x for name, x in parameters.items()}
