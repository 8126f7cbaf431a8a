"""A text file's lines."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from endpoint_handlers.console import Failure
from endpoint_handlers.sources import Source

_CONTEXT = 20  # characters shown before a byte that cannot be read


@dataclass(frozen=True)
class TextFile:
    source: Source
    encoding: str

    @classmethod
    def open(cls, source: Source, encoding: str | None) -> "TextFile":
        """Unicode, unless `encoding` says otherwise: a wrong code page garbles without an error."""
        with source.decompressed() as stream:
            return cls(source, encoding or json.detect_encoding(stream.read(4)))

    def lines(self) -> Iterator[str]:
        count = 0
        with self.source.decompressed() as stream:
            try:
                for count, line in enumerate(io.TextIOWrapper(stream, self.encoding), 1):
                    yield line.removeprefix(codecs.BOM_UTF8.decode()) if count == 1 else line
            except UnicodeDecodeError as error:
                raise self._refusal(error, count) from None
            except (LookupError, UnicodeError) as error:
                cause = f"cannot be read as {self.encoding} ({error})"
                raise Failure(f"{self.source} {cause}. Check --encoding.") from None

    def _refusal(self, error: UnicodeDecodeError, lines_read: int) -> Failure:
        """Python decodes ahead of the lines that it gives, so the byte may be further down."""
        before = error.object[: error.start].decode(error.encoding, "replace")
        *ahead, start = re.split("\r\n?|\n", before)
        after = f", after {start[-_CONTEXT:]!r}," if start else ""
        return Failure(
            f"{self.source}, line {lines_read + len(ahead) + 1}: the byte "
            f"0x{error.object[error.start]:02X}{after} cannot be read as {self.encoding}. Correct "
            "that character. If the whole file has another encoding, name it: Excel's plain CSV "
            "needs --encoding cp1252 in Western Europe and the Americas."
        )
