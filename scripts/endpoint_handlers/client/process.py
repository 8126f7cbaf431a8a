"""An object that lives in a process of its own.

A handler changes its whole process: the module `shared`, torch's threads, the allocator and the
environment. Its threads do not survive a fork, either. So a user's program keeps it at a distance.
"""

import os
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from endpoint_handlers.console import Failure
from endpoint_handlers.signals import unwinding_on_signals

_SECONDS_TO_END = 10
_SERVE = f"from {__name__} import serve; serve()"

_CHILDREN: "weakref.WeakSet[ChildProcess]" = weakref.WeakSet()


def _end(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        process.wait(_SECONDS_TO_END)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    connection.close()


class ChildProcess:
    """It ends when it is closed or dropped, or when this process ends in any way."""

    def __init__(self, make: Callable[[], Any], environment: Mapping[str, str]) -> None:
        """`make` is pickled, and called in the child."""
        self._connection, theirs = Pipe()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # never written: its closing tells the child to end
                stdout=2,  # ours may hold results
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": path, **environment},
                start_new_session=True,  # Ctrl-C in a notebook is not meant for an idle model
            )
        self._lock = threading.Lock()
        self._end = weakref.finalize(self, _end, self._process, self._connection)
        _CHILDREN.add(self)
        self._exchange(make)

    @property
    def alive(self) -> bool:
        return self._end.alive and self._process.poll() is None

    def close(self) -> None:
        self._end()

    def call(self, method: str, *arguments: Any) -> Any:
        """Threads take turns. A Failure leaves the child running, unless it has `alive` false."""
        return self._exchange((method, arguments))

    def _exchange(self, message: Any) -> Any:
        with self._lock:
            try:
                self._connection.send(message)
                value, error, alive = self._connection.recv()
            except (EOFError, ConnectionError):
                self.close()
                status = self._process.returncode
                raise Failure(f"The model's process has ended, with status {status}.") from None
            except BaseException:  # its late reply would be taken for the next call's
                self.close()
                raise
        if not alive:
            self.close()
        if error is not None:
            raise Failure(error)
        return value

    def disown(self) -> None:
        """In a fork, which must neither use the child nor keep it alive."""
        if self._end.detach() and self._process.stdin:
            self._process.stdin.close()
            self._connection.close()
            self._process.returncode = 0


def _disown_all() -> None:
    for child in list(_CHILDREN):
        child.disown()


os.register_at_fork(after_in_child=_disown_all)


def _end_with_parent() -> None:
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def serve() -> None:
    """The child's side."""
    connection, made = Connection(int(sys.argv[1])), None
    os.set_inheritable(connection.fileno(), False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent may have been ignoring it
    with unwinding_on_signals():
        threading.Thread(target=_end_with_parent, daemon=True).start()
        while True:
            value = error = None
            try:
                message = connection.recv()
            except (EOFError, ConnectionError):
                threading.Event().wait()  # for the signal
            try:
                if made is None:
                    made = message()
                else:
                    value = getattr(made, message[0])(*message[1])
            except Failure as failure:
                error = str(failure)
            except Exception:
                error = traceback.format_exc().strip()
            connection.send((value, error, made is not None and getattr(made, "alive", True)))
