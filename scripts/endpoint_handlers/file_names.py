"""Names for the inputs in messages, and for the outputs that are made from them."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

_LONGEST_NAME = 255  # bytes


def kind_of(file: Path) -> str:
    return file.suffix.lower().removeprefix(".")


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


def fits(name: str) -> bool:
    return len(os.fsencode(name)) <= _LONGEST_NAME


def name_hash(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def with_ending(file: Path, ending: str) -> Path:
    """A name that would grow too long is cut, and a hash of it keeps it apart from others."""
    name = file.name
    if not fits(name + ending):
        ending = f"-{name_hash(name)}{ending}"
        while not fits(name + ending):
            name = name[:-1]
    return file.with_name(name + ending)
