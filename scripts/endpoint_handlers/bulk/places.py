"""Where outputs go: under names of their own, never onto an input, and whole or not at all."""

import contextlib
import os
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from endpoint_handlers.console import Failure


def short_names(files: Sequence[Path], given: Sequence[Path]) -> list[str]:
    """Each file's path from the one folder that holds all that was given."""
    root = os.path.commonpath([os.path.abspath(p if p.is_dir() else p.parent) for p in given])
    return [os.path.relpath(file, root) for file in files]


def _folded(name: str) -> str:
    # As the file systems of macOS and Windows compare names.
    return unicodedata.normalize("NFC", name).casefold()


def output_names(names: Sequence[str], formats: Sequence[str]) -> list[str]:
    """a.wav gives a.txt, unless there is an a.mp3 too: they give a.wav.txt and a.mp3.txt."""
    stems = [os.path.splitext(name)[0] for name in names]
    sharing = Counter(map(_folded, stems))
    taken: dict[str, str] = {}
    for name, stem, kind in zip(names, stems, formats, strict=True):
        base = stem if sharing[_folded(stem)] == 1 else name
        output, number = f"{base}.{kind}", 1
        while _folded(output) in taken:
            number += 1
            output = f"{base}-{number}.{kind}"
        taken[_folded(output)] = output
    return list(taken.values())


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino


def protect(inputs: Iterable[Path], outputs: Iterable[Path | None]) -> None:
    """Links and other spellings of a path count too."""
    known = {_identity(file): file for file in inputs if file.exists()}
    for output in outputs:
        if output and output.exists() and (file := known.get(_identity(output))):
            raise Failure(f"The output would overwrite the input {file}. Choose another --out.")
        if output and output.is_dir():
            raise Failure(f"The output {output} is a folder's name. Choose another --out.")


@contextlib.contextmanager
def writing(file: Path | None) -> Iterator[BinaryIO]:
    """A file that appears once it is whole, or standard output."""
    if file is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Engines and their child processes log to standard output, which is for results."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
