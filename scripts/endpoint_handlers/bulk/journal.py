"""The record that a run resumes from: a line that describes the run, then a line for each block."""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from endpoint_handlers.console import Failure

VERSION = 1

Result = dict[str, Any]  # an item's new columns


def _parse(line: bytes) -> Any:
    """None for a line that a kill or a power cut has torn."""
    with contextlib.suppress(ValueError):
        return json.loads(line) if line.endswith(b"\n") else None
    return None


class Journal:
    def __init__(self, stream: IO[bytes], path: Path | None) -> None:
        self._stream, self.path = stream, path
        self.earlier: dict[str, Any] | None = None  # the description of the run being resumed
        self.blocks = self.items = 0
        self._facts: dict[str, Any] = {}

    def load(self) -> None:
        self._stream.seek(0)
        first = self._stream.readline()
        if not first.endswith(b"\n"):
            return
        head = _parse(first)
        if not isinstance(head, dict) or head.get("version") != VERSION:
            raise self._refusal("it is not in a format that this version reads")
        end = len(first)
        for line in self._stream:
            if not isinstance(results := _parse(line), list):
                break
            end += len(line)
            self._count(results)
        self._stream.truncate(end)
        self.earlier = head["run"] if self.blocks else None

    def describe(self, facts: dict[str, Any]) -> None:
        """Add to what is known of this run, and refuse to resume one that differed."""
        self._facts |= facts
        earlier = self.earlier or facts
        if changed := [name for name, fact in facts.items() if earlier.get(name) != fact]:
            raise self._refusal(f"the {' and the '.join(changed)} changed")

    def _refusal(self, reason: str) -> Failure:
        return Failure(f"Cannot resume from {self.path}: {reason}. --restart discards it.")

    def append(self, results: list[Result]) -> None:
        if not self.blocks:  # only now, so that a mistyped --restart discards nothing
            self._stream.truncate(0)
            self._write({"version": VERSION, "run": self._facts})
        self._write(results)
        self._count(results)

    def _count(self, results: list[Result]) -> None:
        self.blocks += 1
        self.items += len(results)

    def _write(self, value: Any) -> None:
        self._stream.seek(0, os.SEEK_END)
        self._stream.write(json.dumps(value, separators=(",", ":")).encode() + b"\n")
        self._stream.flush()

    def results(self) -> Iterator[Result]:
        self._stream.seek(0)
        self._stream.readline()
        for line in self._stream:
            yield from json.loads(line)


@contextlib.contextmanager
def open_journal(path: Path | None, *, restart: bool) -> Iterator[Journal]:
    """It is removed once the run ends well. With no path it cannot be resumed from."""
    if path is None:
        with tempfile.TemporaryFile() as scratch:
            yield Journal(scratch, None)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure(f"Another run is using {path}. Choose another --out.") from None
        journal = Journal(stream, path)
        if not restart:
            journal.load()
        try:
            yield journal
        except BaseException:
            if not os.fstat(stream.fileno()).st_size:
                path.unlink()
            raise
        path.unlink()
