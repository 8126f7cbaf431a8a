"""Names for the inputs in messages, and for the outputs that are made from them."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

CODECS = {"gz": "gzip", "zst": "zstd"}  # by a compressed file's ending

_LONGEST_NAME = 255  # bytes


def kind_of(file: Path) -> str:
    return file.suffix.lower().removeprefix(".")


def without_compression(name: str) -> str:
    return os.path.splitext(name)[0] if kind_of(Path(name)) in CODECS else name


def _folded(name: str) -> str:
    # As the file systems of macOS and Windows compare names.
    return unicodedata.normalize("NFC", name).casefold()


def output_names(names: Sequence[str], formats: Sequence[str]) -> list[str]:
    """a.wav gives a.txt, unless there is an a.mp3 too: they give a.wav.txt and a.mp3.txt."""
    stems = [os.path.splitext(without_compression(name))[0] for name in names]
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
