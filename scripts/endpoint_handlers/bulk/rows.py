"""The rows of the input files, and what the model is asked for each."""

import hashlib
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.blocks import Item
from endpoint_handlers.bulk.journal import VERSION
from endpoint_handlers.bulk.notes import note
from endpoint_handlers.bulk.options import BulkOptions, kind_of
from endpoint_handlers.console import Failure
from endpoint_handlers.outputs import distinct, short_names
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.tables.formats import read_table
from endpoint_handlers.tables.header import is_blank, matching
from endpoint_handlers.tables.table import Table, listed

_PAIR = "text_pair"


def clean(text: str) -> str:
    """Texts that look the same get the same result."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    return text.strip()


class Column:
    """A column that an option names. JSON Lines may spell its key differently on each line."""

    def __init__(self, file: str, table: Table, name: str, option: str) -> None:
        self._keys = matching(table.columns, name)
        if not self._keys:
            names = listed(table.columns)
            raise Failure(f"{file} has no column {name!r} for {option}. Its columns are {names}.")

    def of(self, values: Mapping[str, Any]) -> Any:
        return next((values[key] for key in self._keys if not is_blank(values.get(key))), None)


class Rows:
    def __init__(
        self, folder: Folder, files: list[Path], options: BulkOptions, *, version: int = VERSION
    ) -> None:
        self.files = distinct(files) if version >= 3 else list(dict.fromkeys(files))
        self._verbatim = bool(folder.table("run").get("verbatim")) and version > 1
        self.tables = {
            name: read_table(
                file, options.column, options, verbatim=self._verbatim, version=version
            )
            for name, file in zip(short_names(self.files, self.files), self.files, strict=True)
        }
        self.total = sum(table.count for table in self.tables.values())
        self._pairs = {} if version == 1 else self._pair_columns(folder, options)

    def _pair_columns(self, folder: Folder, options: BulkOptions) -> dict[str, Column]:
        if not folder.table("run").get("pairs"):
            options.refuse(f"needs a model that takes pairs, unlike {folder.name}.", "pair_column")
            return {}
        if options.is_on("split_sentences"):
            options.refuse("cannot go with splitting into sentences.", "pair_column")
            return {}
        columns = {}
        for name, table in self.tables.items():
            unasked = matching(table.columns, _PAIR) and not matching([options.column], _PAIR)
            if options.pair_column or (unasked and kind_of(Path(name)) == "jsonl"):
                columns[name] = Column(name, table, options.pair_column or _PAIR, "--pair-column")
            elif unasked:
                note(f"{name} has a column {_PAIR}. To score pairs, add --pair-column {_PAIR}.")
        return columns

    def _text(self, cell: Any) -> str:
        return "" if cell is None else str(cell) if self._verbatim else clean(str(cell))

    def items(self) -> Iterator[Item]:
        for name, table in self.tables.items():
            source, pair = f"{name}, {table.unit} ", self._pairs.get(name)
            for number, values, cell, problem in table:
                second = pair.of(values) if pair else None
                if isinstance(cell, dict | list) or isinstance(second, dict | list):
                    problem = "Its text is a JSON list or object, not a string"
                text, other = self._text(cell), self._text(second)
                content = {"text": text, _PAIR: other} if text and other else text or None
                yield Item(source, number, content, len(text) + len(other), problem)

    def fingerprint(self) -> str:
        """Of the rows as read, so that --column, --sheet and --encoding count too."""
        digest = hashlib.sha256()
        for name, table in self.tables.items():
            pair = self._pairs.get(name)
            for _, values, text, problem in table:
                second = (pair.of(values),) if pair else ()
                digest.update(ascii((values, text, problem, *second)).encode())
        return digest.hexdigest() + (" verbatim" if self._verbatim else "")
