"""The record that a run resumes from: a line that describes the run, then a line for each block.

An earlier version's lines are left as they are, and the run that resumes them adds its own below.
"""

import contextlib
import fcntl
import functools
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from endpoint_handlers.console import Failure
from endpoint_handlers.outputs import naming_failures

VERSION = 3

ItemResult = dict[str, Any]  # an item's new columns


def _parse(line: bytes) -> Any:
    """None for a line that a kill or a power cut left unfinished."""
    with contextlib.suppress(ValueError):
        return json.loads(line) if line.endswith(b"\n") else None
    return None


@dataclass
class JournalSection:
    """One description of a run, and the blocks below it."""

    run: dict[str, Any] = field(default_factory=dict)
    start: int = 0  # of its first block, in bytes
    end: int = 0
    items: int = 0


class Journal:
    def __init__(self, stream: IO[bytes], path: Path | None) -> None:
        self._stream, self.path = stream, path
        self._sections = {version: JournalSection() for version in range(1, VERSION + 1)}
        self._own = self._sections[VERSION]
        self._facts: dict[str, Any] = {}

    @property
    def items(self) -> int:
        return self._own.items

    @property
    def most_items(self) -> int:
        """How far the run has come, under any version."""
        return max(section.items for section in self._sections.values())

    @property
    def earlier(self) -> dict[int, JournalSection]:
        """What earlier versions have finished, by the version."""
        return {n: one for n, one in self._sections.items() if n < VERSION and one.items}

    @property
    def resumed(self) -> dict[str, Any] | None:
        """The description of the run being resumed."""
        return next((one.run for one in reversed(self._sections.values()) if one.items), None)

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

    def _begin(self, head: Any, start: int) -> JournalSection:
        if not isinstance(head, dict) or head.get("version") not in list(self._sections):
            raise self._refusal("it is not in a format that this version reads")
        section = self._sections[head["version"]]
        section.run, section.start = head["run"], start
        return section

    def describe(self, facts: dict[str, Any]) -> None:
        """Add to what is known of this run, and refuse to resume one that differed."""
        self._facts |= facts
        self.require(self._own, facts)

    def require(self, section: JournalSection, facts: dict[str, Any]) -> None:
        changed = [name for name in facts if section.run.get(name) != facts[name]]
        if section.items and changed:
            names = (name if name.isupper() else name.replace("_", " ") for name in changed)
            raise self._refusal(f"the {' and the '.join(names)} changed")

    def _refusal(self, reason: str) -> Failure:
        return Failure(f"Cannot resume from {self.path}: {reason}. --restart discards it.")

    def append(self, results: list[ItemResult]) -> None:
        if not self.items:  # only now, so that a mistyped --restart discards nothing
            ends = (section.end for section in self.earlier.values())
            self._stream.truncate(max(ends, default=0))
            self._own.start = self._write({"version": VERSION, "run": self._facts})
        self._own.end = self._write(results)
        self._own.items += len(results)

    def _write(self, value: Any) -> int:
        """Append a line, and give the position of its end."""
        with naming_failures(self.path or Path(tempfile.gettempdir())):
            self._stream.seek(0, os.SEEK_END)
            self._stream.write(json.dumps(value, separators=(",", ":")).encode() + b"\n")
            self._stream.flush()
        return self._stream.tell()

    def results(self, version: int = VERSION) -> Iterator[ItemResult]:
        section = self._sections[version]
        position = section.start
        while section.items and position < section.end:
            self._stream.seek(position)  # the file may have been written to meanwhile
            line = self._stream.readline()
            position += len(line)
            yield from json.loads(line)


@contextlib.contextmanager
def open_journal(
    path: Path | None, output: Path | None, *, restart: bool, wait: bool = False
) -> Iterator[Journal]:
    """The file is removed once the run succeeds. With no path, the run cannot be resumed."""
    if path is None:
        with tempfile.TemporaryFile() as scratch:
            yield Journal(scratch, None)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # It holds the results, so it is as private as the file that they will replace.
    mode = output.stat().st_mode & 0o666 | 0o600 if output and output.is_file() else 0o666
    with open(path, "a+b", opener=functools.partial(os.open, mode=mode)) as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise Failure(f"Another run is using {path}. Choose another --out.") from None
        journal = Journal(stream, path)
        if not restart:
            journal.load()
        try:
            yield journal
        except BaseException:
            if not os.fstat(stream.fileno()).st_size:
                path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)
