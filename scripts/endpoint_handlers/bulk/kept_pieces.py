"""The finished pieces of long recordings, beside the journal and in the result cache's format."""

import contextlib
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.cache import ResultCache

_ENDING = ".pieces"


class PieceFile:
    """It is made at the first piece, since most runs have none."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()

    def get(self, key: str) -> Any:
        with self._lock:
            if not self._path.exists():
                return None
            with contextlib.closing(ResultCache(self._path)) as cache:
                return cache.get([key.encode()]).get(key.encode())

    def __setitem__(self, key: str, reply: Any) -> None:
        with self._lock, contextlib.closing(ResultCache(self._path)) as cache:
            shutil.copymode(self._path.with_suffix(""), self._path)  # as private as the journal
            cache.put({key.encode(): reply})


@contextlib.contextmanager
def pieces_beside(journal: Path | None, *, restart: bool) -> Iterator[Path | None]:
    """The file's path. It is removed once the run succeeds, as the journal is."""
    path = journal and journal.with_name(journal.name + _ENDING)
    if path and restart:
        path.unlink(missing_ok=True)
    yield path
    if path:
        path.unlink(missing_ok=True)
