"""End as tidily on SIGTERM as on Ctrl-C."""

import atexit
import contextlib
import multiprocessing
import signal
import sys
from collections.abc import Iterator


class _Terminated(BaseException):
    """Not an Exception, so that no handler takes it for one item's failure."""


def _unwind(number: int, _frame: object) -> None:
    if not isinstance(sys.exception(), _Terminated):  # `timeout` sends its signal twice
        raise _Terminated(number)


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """By default SIGTERM and SIGHUP end Python at once, and leave temporary files and engines."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, _unwind) for number in numbers}
    try:
        yield
    except _Terminated as terminated:
        for child in multiprocessing.active_children():
            child.terminate()
        atexit._run_exitfuncs()  # death by a signal skips them, and they remove temporary folders
        (number,) = terminated.args
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)  # so that the parent sees why
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
