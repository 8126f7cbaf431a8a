"""Write output files: never onto an input, and whole or not at all."""

import contextlib
import errno
import filecmp
import itertools
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from endpoint_handlers.console import Failure, note
from endpoint_handlers.file_names import CODECS, fits, kind_of, name_hash, with_ending


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino


def protect(inputs: Iterable[Path], outputs: Iterable[Path | None]) -> None:
    """Refuse an output that is an input or cannot be written. Links to an input count too."""
    known = {_identity(file): file for file in inputs if file.exists()}
    folders: set[Path] = set()
    for output in filter(None, outputs):
        if os.path.exists(output) and (file := known.get(_identity(output))):
            raise Failure(f"The output would overwrite the input {file}. Choose another --out.")
        if os.path.isdir(output):
            raise Failure(f"The output {output} is a folder's name. Choose another --out.")
        with naming_failures(output):
            _try_writing(Path(os.path.realpath(output)), folders)


def _try_writing(file: Path, tried: set[Path]) -> None:
    """Raise what writing the file would raise, without making it or its folders."""
    if not all(map(fits, file.parts)):
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    if os.path.lexists(file):
        os.close(os.open(file, os.O_WRONLY | os.O_NONBLOCK))
    folder = next(filter(os.path.lexists, file.parents))
    if folder not in tried:
        tempfile.TemporaryFile(dir=folder).close()
        tried.add(folder)


@contextlib.contextmanager
def naming_failures(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"{file} cannot be written: {error.strerror or error}.") from error


def _same(old: Path, new: Path) -> bool:
    def sheets(file: Path) -> dict[str, int]:  # a workbook also holds the time it was saved
        with zipfile.ZipFile(file) as book:
            return {one.filename: one.CRC for one in book.filelist if one.filename[:3] == "xl/"}

    if old.suffix.lower() == ".xlsx" and zipfile.is_zipfile(old) and zipfile.is_zipfile(new):
        return sheets(old) == sheets(new)
    filecmp.clear_cache()  # it would trust sizes and times
    return filecmp.cmp(old, new, shallow=False)


def _back_up(file: Path) -> Path:
    """Copy it to NAME.~1~, which cannot be taken for a transcript or a reference."""
    # Parquet's readers take all of a folder's files that are not hidden, whatever their ending.
    base = file.with_name(f".{file.name}") if kind_of(file) == "parquet" else file
    names = (with_ending(base, f".~{number}~") for number in itertools.count(1))
    backup = next(itertools.filterfalse(os.path.lexists, names))
    try:
        with file.open("rb") as old, backup.open("wb") as copy:
            _inherit(file, backup)  # first, so that a private file's copy is never open to all
            _copy(old, copy)
        with contextlib.suppress(PermissionError):
            shutil.copystat(file, backup)  # its times
    except BaseException:
        backup.unlink(missing_ok=True)  # half a copy would pass for a whole one
        raise
    return backup


def _copy(source: BinaryIO, target: BinaryIO, start: int = 0) -> None:
    source.seek(start)
    target.seek(start)
    shutil.copyfileobj(source, target)
    target.flush()
    os.fsync(target.fileno())


def _write_over(target: Path, new: Path) -> None:
    """Write in place. The file grows first, so a full disk leaves its old bytes whole."""
    size = target.stat().st_size
    with new.open("rb") as source:
        try:
            with target.open("r+b") as stream:
                _copy(source, stream, size)
        except BaseException:
            os.truncate(target, size)
            raise
        with target.open("r+b") as stream:
            _copy(source, stream)
            stream.truncate()


def _replace(file: Path, target: Path, new: Path, *, backup: bool) -> None:
    """`target` is `file` with its symbolic links resolved."""
    linked = target.stat().st_nlink > 1  # renaming would leave its other names behind
    # Writing in place can be cut short, so the earlier content is copied even with no `backup`.
    kept = _back_up(file) if (backup or linked) and not _same(file, new) else None
    try:
        if not linked:
            new.replace(target)
        elif kept:
            _write_over(target, new)
        else:
            os.utime(target)
        if kept and not backup:
            kept.unlink()
    finally:
        if kept and kept.exists():
            note(f"{file} exists. The earlier one is kept as {kept.name}")


def _inherit(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):  # not everyone may give a file away
            os.chown(new, *owner)
    with contextlib.suppress(PermissionError):  # some file systems have no modes
        shutil.copystat(old, new)
        os.utime(new)


@contextlib.contextmanager
def writing(file: Path | None, *, backup: bool = False) -> Iterator[BinaryIO]:
    """A file that appears once it is whole, with its earlier mode and links, or standard output."""
    if file is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    target = Path(os.path.realpath(file))
    partial = target.with_name(f".{name_hash(target.name)}.partial")
    with naming_failures(file):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                if existed := target.exists():
                    _inherit(target, partial)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if existed:
                _replace(file, target, partial, backup=backup)
            else:
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def compressing(stream: BinaryIO, file: Path | None) -> Iterator[BinaryIO]:
    """The stream, behind the compression that the file's ending names, if any."""
    if not (file and (codec := CODECS.get(kind_of(file)))):
        yield stream
        return
    from pyarrow import CompressedOutputStream

    # pyarrow closes what it writes to, so it gets a copy.
    with open(os.dup(stream.fileno()), "wb") as copy, CompressedOutputStream(copy, codec) as packed:
        yield packed


def to_utf8(text: str) -> bytes:
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    return text.encode("utf-8", "backslashreplace")


def write_text(file: Path | None, text: str, *, backup: bool = False) -> None:
    with writing(file, backup=backup) as stream:
        stream.write(to_utf8(text))
