"""Remarks go to standard error, since standard output holds results."""

import sys

from endpoint_handlers.console import redacted


def note(message: str) -> None:
    print(redacted(message), file=sys.stderr, flush=True)
