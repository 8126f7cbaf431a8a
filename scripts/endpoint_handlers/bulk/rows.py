"""The rows of the input files, and what the model is asked for each."""

import hashlib
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.client.parameters import is_on
from endpoint_handlers.console import Failure, note
from endpoint_handlers.file_names import kind_of, short_names
from endpoint_handlers.outputs import distinct
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.tables.formats import read_table
from endpoint_handlers.tables.header import is_blank, matching
from endpoint_handlers.tables.table import Reading, Table, TableOptions, listed

_PAIR = "text_pair"


def clean(text: str) -> str:
    """Texts that look the same get the same result."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    return text.strip()


class NamedColumn:
    """A column that an option names. JSON Lines may spell its key differently on each line."""

    def __init__(self, file: str, table: Table, name: str, option: str) -> None:
        self._keys = matching(table.columns, name)
        if not self._keys:
            names = listed(table.columns)
            raise Failure(f"{file} has no column {name!r} for {option}. Its columns are {names}.")

    def of(self, values: Mapping[str, Any]) -> Any:
        return next((values[key] for key in self._keys if not is_blank(values.get(key))), None)


class InputRows:
    def __init__(
        self, folder: Folder, files: list[Path], options: TableOptions, parameters: dict[str, Any]
    ) -> None:
        self.files = self.distinct(files)
        self.reading = self.choose_reading(folder, options)
        names = short_names(self.files, self.files)
        self.tables = dict(zip(names, map(self.read, self.files), strict=True))
        self.total = sum(table.count for table in self.tables.values())
        self._pairs = self.pair_columns(folder, parameters)

    def distinct(self, files: list[Path]) -> list[Path]:
        return distinct(files)

    def choose_reading(self, folder: Folder, options: TableOptions) -> Reading:
        return Reading(**vars(options), verbatim=bool(folder.table("run").get("verbatim")))

    def read(self, file: Path) -> Table:
        return read_table(file, self.reading)

    def pair_columns(self, folder: Folder, parameters: dict[str, Any]) -> dict[str, NamedColumn]:
        """The column of each file that holds the second text of a pair."""
        options = self.reading
        if not folder.table("run").get("pairs"):
            reason = f"needs a model that takes pairs, unlike {folder.name}."
            refuse_options(reason, pair_column=options.pair_column)
            return {}
        if is_on(parameters, "split_sentences"):
            reason = "cannot go with splitting into sentences."
            refuse_options(reason, pair_column=options.pair_column)
            return {}
        columns = {}
        for name, table in self.tables.items():
            unasked = matching(table.columns, _PAIR) and not matching([options.column], _PAIR)
            if options.pair_column or (unasked and kind_of(Path(name)) == "jsonl"):
                columns[name] = NamedColumn(
                    name, table, options.pair_column or _PAIR, "--pair-column"
                )
            elif unasked:
                note(f"{name} has a column {_PAIR}. To score pairs, add --pair-column {_PAIR}.")
        return columns

    def _text(self, cell: Any) -> str:
        return "" if cell is None else str(cell) if self.reading.verbatim else clean(str(cell))

    def items(self) -> Iterator[InputItem]:
        for name, table in self.tables.items():
            source, pair = f"{name}, {table.unit} ", self._pairs.get(name)
            for number, values, cell, problem in table:
                second = pair.of(values) if pair else None
                if isinstance(cell, dict | list) or isinstance(second, dict | list):
                    problem = "Its text is a JSON list or object, not a string"
                text, other = self._text(cell), self._text(second)
                content = {"text": text, _PAIR: other} if text and other else text or None
                yield InputItem(source, number, content, len(text) + len(other), problem)

    def fingerprint(self) -> str:
        """A hash of the rows as read, so that --column, --sheet and --encoding count too."""
        digest = hashlib.sha256()
        for name, table in self.tables.items():
            pair = self._pairs.get(name)
            for _, values, text, problem in table:
                second = (pair.of(values),) if pair else ()
                digest.update(ascii((values, text, problem, *second)).encode())
        return digest.hexdigest() + (" verbatim" if self.reading.verbatim else "")
