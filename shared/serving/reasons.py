"""Why a request was refused, for the log.

A refusal's message may quote the request, so only words that stand in the code are kept.
"""

import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from shared.errors import RequestError


def _strings(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple):
            yield from _strings(constant)


def loggable_reason(error: BaseException) -> str:
    """Such as `top_p must be a number between 0 and 1 (RequestError at values.py:43)`."""
    while isinstance(error.__context__, RequestError):  # a route may have reworded it
        error = error.__context__
    steps = list(traceback.walk_tb(error.__traceback__))
    if not steps:
        return type(error).__name__
    last, line = steps[-1]
    literals = {text for frame, _ in steps for text in _strings(frame.f_code.co_consts)}
    literals |= {*_strings(value for name, value in last.f_globals.items() if name.isupper())}

    message = str(error.detail if isinstance(error, HTTPException) else error)
    parameter = getattr(error, "parameter", None)
    parameter = parameter if parameter in literals else None
    rule, got, _ = message.partition(", got ")
    if parameter and got and rule.startswith(f"{parameter} must be "):  # from `values.refusal`
        said = rule
    else:
        known = max(filter(message.startswith, literals), key=len, default="")
        said = message if known == message else f"{known}..."
        said = f"{parameter}: {said}" if parameter else said
    return f"{said} ({type(error).__name__} at {Path(last.f_code.co_filename).name}:{line})"
