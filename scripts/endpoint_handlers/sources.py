"""Input files wherever they are: on this machine, at an fsspec address, or in a pipe."""

import contextlib
import glob
import io
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from endpoint_handlers.console import Failure, note
from endpoint_handlers.file_names import kind_of, without_compression

_ADDRESS = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_WILDCARD = re.compile(r"[*?[]")
_CREDENTIALS = re.compile(r"(?<=://)[^/@]*:[^/]*@")
_CODECS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f": "zstd"}  # by a file's first bytes
# What stores call a file's version. fsspec's own `ukey` also changes when a file is only read.
_VERSIONS = ("ETag", "etag", "blob_id", "CRC", "mtime", "last_modified", "created")
_WEB = ("http://", "https://")


@dataclass(frozen=True)
class Source:
    """A file or a folder."""

    location: str  # a path, or an address
    root: str = ""  # the folder that it was found in, if it was not named
    format: str | None = None  # in place of its ending's
    pipe: str | None = None  # the name of the stream that it is a copy of

    @classmethod
    def of(cls, file: "Path | Source") -> "Source":
        return file if isinstance(file, Source) else cls(str(file))

    def __str__(self) -> str:
        """Without the parts of an address that may hold a secret."""
        shown = _CREDENTIALS.sub("", self.pipe or self.location)
        return shown.partition("?")[0] if shown.startswith(_WEB) else shown

    @property
    def path(self) -> Path | None:
        """None unless it is on this machine."""
        return None if _ADDRESS.match(self.location) else Path(self.location)

    @property
    def kind(self) -> str:
        return self.format or self.ending

    @property
    def ending(self) -> str:
        return kind_of(Path(without_compression(self.inner_name)))

    @property
    def inner_name(self) -> str:
        """Its name, less any archive that holds it."""
        protocol, slashes, rest = str(self).partition("://")
        return protocol + slashes + rest.partition("::")[0]

    @property
    def is_folder(self) -> bool:
        return self.path.is_dir() if self.path else self._remote("isdir")

    def absolute(self) -> "Source":
        if self.path is None:
            return self
        root = self.root and os.path.abspath(self.root)
        return replace(self, location=os.path.abspath(self.location), root=root)

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except Failure:
            raise
        except Exception as error:  # each store's library has errors of its own
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            cause = cause.replace(self.location, str(self)).strip().rstrip(".")
            raise Failure(f"{self} cannot be read: {cause}.") from error

    def _store(self) -> tuple[Any, str]:
        """The file system of an address, and its path there."""
        from fsspec import url_to_fs

        return tuple(url_to_fs(self.location))

    def _remote(self, method: str) -> Any:
        with self._naming_failures():
            store, path = self._store()
            return getattr(store, method)(path)

    @contextlib.contextmanager
    def open(self, **options: Any) -> Iterator[BinaryIO]:
        """Its stored bytes. An error inside is a Failure that names it. `options` are fsspec's."""
        with self._naming_failures():
            store, path = (None, "") if self.path else self._store()
            with (
                store.open(path, "rb", **options) if store else open(self.location, "rb") as stream
            ):
                yield stream

    @contextlib.contextmanager
    def decompressed(self) -> Iterator[BinaryIO]:
        with self.open() as stream:
            codec = _CODECS.get(stream.read(3))
            stream.seek(0)
            if codec:
                from pyarrow import CompressedInputStream

                stream = io.BufferedReader(CompressedInputStream(stream, codec))
            yield stream

    def stamp(self) -> str:
        """It changes when the file does, and takes no reading."""
        if self.path is None:
            info = self._remote("info")
            return f"{info.get('size')} {next(filter(None, map(info.get, _VERSIONS)), '')}"
        status = self.path.stat()
        return f"{status.st_size} {status.st_mtime_ns}"

    def beside(self, name: str) -> "Source":
        """A file that this one names. A relative path starts from its folder, or else from ours."""
        if _ADDRESS.match(name) or os.path.isabs(name) or self.pipe:
            return Source(name)
        near = os.path.join(os.path.dirname(self.location), name)
        return Source(
            name if self.path and not os.path.exists(near) and os.path.exists(name) else near
        )

    def _matches(self) -> list[str]:
        if self.path:
            return glob.glob(self.location, recursive=True)
        return [self._sibling(path) for path in self._remote("glob")]

    def _sibling(self, path: str) -> str:
        """The address of another path in the same store."""
        store, own = self._store()
        protocol, _, rest = self.location.partition("://")
        typed, *outer = rest.split("::")  # as in zip://shards::s3://bucket/all.zip
        if not typed.rstrip("/").endswith(own := own.strip("/")):
            return str(store.unstrip_protocol(path))
        host = typed.rstrip("/").removesuffix(own) if own else typed.rstrip("/") + "/"
        return "::".join([f"{protocol}://{host}{path.lstrip('/')}", *outer])

    def files(self) -> list["Source"]:
        """Those in a folder at any depth, in order, except the hidden ones."""
        if self.path:
            found = [str(file) for file in self.path.rglob("*") if file.is_file()]
        else:
            found = [self._sibling(path) for path in self._remote("find")]
        found.sort(key=lambda location: location.split("/"))
        sources = (replace(self, location=one, root=self.root or self.location) for one in found)
        return [one for one in sources if not one.has_part(".", "__pycache__")]

    def has_part(self, *starts: str) -> bool:
        """Whether it, or a folder between it and its root, has a name that starts so."""
        below = Path(os.path.relpath(self.location, self.root or self.location))
        return any(part.startswith(starts) for part in below.parts)


def _expand(given: Source) -> list[Source]:
    """A name that exists is never taken for a pattern."""
    if os.path.exists(given.location) if given.path else given._remote("exists"):
        return [given]
    if given.location.startswith(_WEB) or not _WILDCARD.search(given.location):
        return []
    parts = given.location.split("/")
    fixed = "/".join(itertools.takewhile(lambda part: not _WILDCARD.search(part), parts))
    return [replace(given, location=one, root=fixed or ".") for one in sorted(given._matches())]


@contextlib.contextmanager
def found_sources(given: Sequence[str], format: str | None = None) -> Iterator[list[Source]]:
    """The files and folders that arguments name. A pipe is copied, since it can be read once."""
    sources: list[Source] = []
    missing = []
    with contextlib.ExitStack() as stack:
        for name in dict.fromkeys(given):
            source = Source(os.path.expanduser(name.removeprefix("file://")), format=format)
            if name == "-" or (source.path and source.path.is_fifo()):
                pipe = sys.stdin.buffer if name == "-" else stack.enter_context(source.open())
                copy = stack.enter_context(tempfile.NamedTemporaryFile())
                shutil.copyfileobj(pipe, copy)
                copy.flush()
                shown = "stdin" if name == "-" else name
                sources.append(Source(copy.name, format=format or source.kind or "txt", pipe=shown))
            elif found := _expand(source):
                sources += found
            else:
                missing.append(str(source))
        if missing:
            raise Failure(f"There is no file {', '.join(missing)}.")
        yield sources


def distinct(sources: Sequence[Source]) -> list[Source]:
    """Each file under the first of its names, however its paths are spelled or linked."""
    first: dict[Any, Source] = {}
    for source in sources:
        status = source.path and source.path.stat()
        same = first.setdefault((status.st_dev, status.st_ino) if status else str(source), source)
        if Path(same.location) != Path(source.location):
            note(f"{source} is the same file as {same}, which is read once.")
    return list(first.values())


def short_names(sources: Sequence[Source], given: Sequence[Source] = ()) -> list[str]:
    """Each file's path from the one folder that holds them, or that holds all that was `given`."""

    def full(source: Source) -> str:
        return os.path.abspath(str(source) if source.path else f"/{source.inner_name}")

    def folder(source: Source) -> str:
        if source.root:
            return full(Source(source.root))
        return full(source) if given and source.is_folder else os.path.dirname(full(source))

    root = os.path.commonpath(list(map(folder, given or sources)))
    return [os.path.relpath(full(source), root) for source in sources]
