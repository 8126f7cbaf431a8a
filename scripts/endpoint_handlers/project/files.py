"""A repo's files, on this machine or on the Hub, and how to tell that two are the same."""

import hashlib
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# The Hub keeps anything bigger in large-file storage.
LARGE = 10 * 2**20


@dataclass(frozen=True)
class Digest:
    """The Hub lists a large file by its SHA-256, and any other by its git blob id."""

    sha256: str | None = None
    git_blob: str | None = None

    @classmethod
    def of(cls, file: Path) -> "Digest":
        with file.open("rb") as stream:
            sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
        size = file.stat().st_size
        if size > LARGE:
            return cls(sha256)
        return cls(sha256, hashlib.sha1(b"blob %d\0" % size + file.read_bytes()).hexdigest())

    def matches(self, other: "Digest | None") -> bool:
        if other is None:
            return False
        if self.sha256 and other.sha256:
            return self.sha256 == other.sha256
        return self.git_blob is not None and self.git_blob == other.git_blob


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str
    path: str
    size: int
    digest: Digest
    copyable: bool  # the Hub copies only files in its Xet storage between repos

    @property
    def is_large(self) -> bool:
        return self.digest.sha256 is not None


File = Path | HubFile


def digests(files: Mapping[str, File]) -> dict[str, Digest]:
    return {
        name: file.digest if isinstance(file, HubFile) else Digest.of(file)
        for name, file in files.items()
    }


def size_of(file: File) -> int:
    return file.size if isinstance(file, HubFile) else file.stat().st_size


def place(files: Mapping[str, Path], out: Path, *, link_large: bool = False) -> None:
    for name, file in files.items():
        target = out / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if link_large and size_of(file) > LARGE:
            target.symlink_to(file.resolve())
        else:
            shutil.copyfile(file, target)
