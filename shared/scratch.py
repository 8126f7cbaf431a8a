"""A temporary folder that goes however the process ends."""

import atexit
import contextlib
import functools
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

# `read` returns at a line, or when the pipe closes because its other end has died.
_REMOVE_AFTERWARDS = 'trap "" HUP INT TERM; read -r line; command -p rm -rf -- "$1"'
_TRIES = 100  # a loading thread can add another file to a folder that has just been emptied

_FOLDERS: set[Path] = set()


@contextlib.contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """A shell process waits to remove the folder, so that not even SIGKILL leaves it behind.

    A signal handler would not be enough: a container's server owns the signals, and a merge can
    run out of memory.
    """
    folder = Path(parent or tempfile.gettempdir(), prefix + secrets.token_hex(8)).absolute()
    command = ["/bin/sh", "-c", _REMOVE_AFTERWARDS, "sh", str(folder)]
    # In its own session, it outlives a signal to our whole process group.
    remover = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    _remove_at_exit()
    _FOLDERS.add(folder)
    try:
        folder.mkdir(mode=0o700)
        yield folder
    finally:
        remover.communicate(b"\n")
        _FOLDERS.discard(folder)


def _remove_all() -> None:
    for folder in [*_FOLDERS]:
        for _ in range(_TRIES):
            shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _remove_at_exit() -> None:
    """Another thread may still be filling one, and would never reach its `finally`."""
    atexit.register(_remove_all)
    os.register_at_fork(after_in_child=_FOLDERS.clear)  # a child's end must not remove ours


def remove_scratch_on_sigterm() -> None:
    """A container stops with its main process, and the remover would then have no time."""

    def end(number: int, _frame: object) -> None:
        _remove_all()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # Process 1 cannot die by its own signal. It leaves by the usual exit.
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and os.getpid() != 1:
        signal.signal(signal.SIGTERM, end)
