"""Remarks go to standard error, since standard output holds results."""

import sys

from tqdm import tqdm

from endpoint_handlers.console import redacted


def note(message: str) -> None:
    with tqdm.external_write_mode(sys.stderr):  # clear of a progress bar
        print(redacted(message), file=sys.stderr, flush=True)
