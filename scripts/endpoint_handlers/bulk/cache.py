"""Replies that later runs reuse, in SQLite. docs/bulk.md describes the format."""

import contextlib
import hashlib
import json
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from endpoint_handlers.console import Failure

VERSION = 1

_APPLICATION = int.from_bytes(b"EHrc")
_TABLE = "CREATE TABLE replies (key BLOB PRIMARY KEY, reply NOT NULL)"
_LONGEST_PLAIN = 500  # characters of a reply. Compression does little for a shorter one
_SECONDS_TO_WAIT = 600  # for another run's write
_KEYS_AT_ONCE = 500

_to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def content_hash(content: Any) -> bytes:
    """A recording counts by its bytes, wherever they are."""
    if isinstance(content, Path):
        with content.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    data = content if isinstance(content, bytes) else _to_json(content).encode()
    return hashlib.sha256(data).digest()


def cache_keys(scope: Mapping[str, Any], inputs: Sequence[Any]) -> list[bytes]:
    """`scope` is all else that decides a reply."""
    start = content_hash(scope)
    return [hashlib.sha256(start + content_hash(one)).digest() for one in inputs]


def _encoded(reply: Any) -> str | bytes:
    text = json.dumps(reply, separators=(",", ":"))
    return text if len(text) <= _LONGEST_PLAIN else zlib.compress(text.encode())


def _decoded(stored: str | bytes) -> Any:
    return json.loads(stored if isinstance(stored, str) else zlib.decompress(stored))


class ResultCache:
    """It keeps SQLite's default journal, since the write-ahead log fails on a shared folder."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        with self._naming_failures():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._base = sqlite3.connect(path, _SECONDS_TO_WAIT, check_same_thread=False)
            with self._base:
                self._base.execute("BEGIN IMMEDIATE")
                self._check_or_create()

    def _check_or_create(self) -> None:
        application, version, tables = (
            self._base.execute(query).fetchone()[0]
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if not (application or version or tables):
            self._base.execute(_TABLE)
            self._base.execute(f"PRAGMA application_id = {_APPLICATION}")
            self._base.execute(f"PRAGMA user_version = {VERSION}")
        elif application != _APPLICATION:
            raise sqlite3.DatabaseError("it is another program's database")
        elif version != VERSION:
            raise sqlite3.DatabaseError(f"its format is version {version}, of a later release")

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.Error, zlib.error, OSError, ValueError) as error:
                raise Failure(f"{self._path} cannot be used as a cache: {error}.") from error

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Any]:
        found: dict[bytes, str | bytes] = {}
        with self._naming_failures():
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                some = keys[start : start + _KEYS_AT_ONCE]
                query = f"SELECT key, reply FROM replies WHERE key IN ({','.join('?' * len(some))})"
                found.update(self._base.execute(query, some))
            return {key: _decoded(reply) for key, reply in found.items()}

    def put(self, replies: Mapping[bytes, Any]) -> None:
        """All of them or none. Where another run was first, its reply stays."""
        rows = [(key, _encoded(reply)) for key, reply in replies.items()]
        with self._naming_failures(), self._base:
            self._base.executemany("INSERT OR IGNORE INTO replies VALUES (?, ?)", rows)

    def close(self) -> None:
        self._base.close()
