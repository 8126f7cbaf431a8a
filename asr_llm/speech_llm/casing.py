"""truecase's algorithm on its own counts, held in arrays in place of 400 MB of dictionaries.

The tables are converted by another process, which is this file run as a script. That gives the
memory back, and unpickling them here would stop every thread for seconds.
"""

import io
import subprocess
import sys
import zlib
from typing import Any

import numpy as np
from nltk.tokenize.treebank import TreebankWordDetokenizer
from truecase import TrueCaser

_COUNTS = ("uni_dist", "backward_bi_dist", "forward_bi_dist", "trigram_dist")


def _hash(key: str) -> int:
    """63 bits that are the same in every process, and quick for millions of keys."""
    data = key.encode()
    return zlib.crc32(data) << 31 ^ zlib.crc32(data[::-1])


class _Counts:
    def __init__(self, hashes: np.ndarray, counts: np.ndarray) -> None:
        self._hashes, self._counts = hashes, counts

    def __getitem__(self, key: str) -> int:
        wanted = _hash(key)
        place = min(int(self._hashes.searchsorted(wanted)), len(self._hashes) - 1)
        return int(self._counts[place]) if self._hashes[place] == wanted else 0


class _Spellings:
    """For a word in lower case, the ways in which it has been written."""

    def __init__(self, lines: _Counts, text: bytes) -> None:
        self._lines, self._text = lines, text

    def __contains__(self, word: str) -> bool:
        return bool(self._lines[word])

    def __getitem__(self, word: str) -> list[str]:
        start = self._lines[word]
        return self._text[start : self._text.index(b"\n", start)].decode().split()


class CompactTrueCaser(TrueCaser):
    def __init__(self) -> None:
        # -P keeps this package's modules from hiding others of the same name.
        written = subprocess.run(
            [sys.executable, "-P", __file__], stdout=subprocess.PIPE, check=True
        )
        with np.load(io.BytesIO(written.stdout)) as arrays:
            tables = {
                name: _Counts(arrays[f"{name}_hashes"], arrays[name])
                for name in (*_COUNTS, "lines")
            }
            self.word_casing_lookup = _Spellings(tables.pop("lines"), arrays["spellings"].tobytes())
        for name, table in tables.items():
            setattr(self, name, table)
        self.detknzr = TreebankWordDetokenizer()


def _write_tables() -> None:
    caser, spellings, lines = TrueCaser(), bytearray(b"\n"), {}
    for word, forms in caser.word_casing_lookup.items():
        lines[word] = len(spellings)
        # Where two spellings tie, the first wins, so lower case goes first.
        spellings += f"{' '.join(sorted(forms, reverse=True))}\n".encode()
    arrays: dict[str, Any] = {"spellings": np.frombuffer(spellings, np.uint8)}
    tables = {name: getattr(caser, name) for name in _COUNTS} | {"lines": lines}
    for name, table in tables.items():
        hashes = np.fromiter(map(_hash, table.keys()), np.int64)
        order = hashes.argsort()
        arrays[f"{name}_hashes"] = hashes[order]
        arrays[name] = np.fromiter(table.values(), np.int32)[order]
    file = io.BytesIO()
    np.savez(file, **arrays)
    sys.stdout.buffer.write(file.getbuffer())


if __name__ == "__main__":
    _write_tables()
