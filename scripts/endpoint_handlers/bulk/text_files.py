"""A text file's lines, in whichever encoding it was saved."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bs4 import UnicodeDammit

from endpoint_handlers.bulk.notes import note
from endpoint_handlers.console import Failure

# Tried in order, after a byte-order mark. Statistical detectors misread short valid UTF-8.
_ENCODINGS = ["utf-8", "cp1252"]


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None) -> "TextFile":
        if encoding is None:
            encoding = UnicodeDammit(path.read_bytes(), user_encodings=_ENCODINGS).original_encoding
            if encoding and not encoding.startswith("utf"):
                note(f"{path} is not UTF-8, and is read as {encoding}. --encoding names another.")
        return cls(path, encoding or "utf-8")  # an empty file has none

    def lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.encoding) as stream:
                yield stream.readline().removeprefix(codecs.BOM_UTF8.decode())
                yield from stream
        except (LookupError, UnicodeError) as error:
            reason = getattr(error, "reason", error)
            message = f"{self.path} cannot be read as {self.encoding} ({reason}). Check --encoding."
            raise Failure(message) from None
