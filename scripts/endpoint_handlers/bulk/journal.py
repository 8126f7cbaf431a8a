"""The record that a run resumes from: a line that describes the run, then a line for each block.

A file of version 1 is left as it is, and the run that resumes it writes its own lines below.
"""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from endpoint_handlers.bulk.places import naming_failures
from endpoint_handlers.console import Failure

VERSION = 2

Result = dict[str, Any]  # an item's new columns


def _parse(line: bytes) -> Any:
    """None for a line that a kill or a power cut has torn."""
    with contextlib.suppress(ValueError):
        return json.loads(line) if line.endswith(b"\n") else None
    return None


@dataclass
class _Section:
    """One description of a run, and the blocks below it."""

    run: dict[str, Any] = field(default_factory=dict)
    start: int = 0  # of its first block, in bytes
    end: int = 0
    items: int = 0


class Journal:
    def __init__(self, stream: IO[bytes], path: Path | None) -> None:
        self._stream, self.path = stream, path
        self.version_1, self._own = _Section(), _Section()
        self._facts: dict[str, Any] = {}

    @property
    def items(self) -> int:
        return self._own.items

    @property
    def earlier(self) -> dict[str, Any] | None:
        """The description of the run being resumed."""
        return next((one.run for one in (self._own, self.version_1) if one.items), None)

    def load(self) -> None:
        self._stream.seek(0)
        section, end = None, 0
        for line in self._stream:
            value = _parse(line)
            if section and isinstance(value, list):
                section.items += len(value)
            elif isinstance(value, dict) or (not section and line.endswith(b"\n")):
                section = self._begin(value, end + len(line))
            else:
                break
            section.end = end = end + len(line)
        self._stream.truncate(end)

    def _begin(self, head: Any, start: int) -> _Section:
        if not isinstance(head, dict) or head.get("version") not in (1, VERSION):
            raise self._refusal("it is not in a format that this version reads")
        if head["version"] == VERSION:
            self._own = _Section(head["run"], start)
            return self._own
        name, _block_size = head["run"]["model"]
        self.version_1 = _Section(head["run"] | {"model": name}, start)
        return self.version_1

    def describe(self, facts: dict[str, Any], in_version_1: dict[str, Any] | None = None) -> None:
        """Add to what is known of this run, and refuse to resume one that differed."""
        self._facts |= facts
        for section, now in ((self._own, facts), (self.version_1, facts | (in_version_1 or {}))):
            changed = [name for name, fact in now.items() if section.run.get(name) != fact]
            if section.items and changed:
                raise self._refusal(f"the {' and the '.join(changed)} changed")

    def _refusal(self, reason: str) -> Failure:
        return Failure(f"Cannot resume from {self.path}: {reason}. --restart discards it.")

    def append(self, results: list[Result]) -> None:
        if not self.items:  # only now, so that a mistyped --restart discards nothing
            self._stream.truncate(self.version_1.end if self.version_1.items else 0)
            self._own.start = self._write({"version": VERSION, "run": self._facts})
        self._own.end = self._write(results)
        self._own.items += len(results)

    def _write(self, value: Any) -> int:
        """Where the line ends."""
        with naming_failures(self.path or Path(tempfile.gettempdir())):
            self._stream.seek(0, os.SEEK_END)
            self._stream.write(json.dumps(value, separators=(",", ":")).encode() + b"\n")
            self._stream.flush()
        return self._stream.tell()

    def _results(self, section: _Section) -> Iterator[Result]:
        position = section.start
        while section.items and position < section.end:
            self._stream.seek(position)  # the file may have been written to meanwhile
            line = self._stream.readline()
            position += len(line)
            yield from json.loads(line)

    def results(self) -> Iterator[Result]:
        return self._results(self._own)

    def version_1_results(self) -> Iterator[Result]:
        return self._results(self.version_1)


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
