"""Rows in, and the same rows out with the results as new columns."""

import hashlib
import itertools
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.blocks import Item
from endpoint_handlers.bulk.columns import new_names, to_columns
from endpoint_handlers.bulk.journal import Result
from endpoint_handlers.bulk.notes import note
from endpoint_handlers.bulk.options import BulkOptions, Destination, kind_of
from endpoint_handlers.bulk.places import output_names, protect, short_names
from endpoint_handlers.bulk.reading import read_table
from endpoint_handlers.bulk.table import Table
from endpoint_handlers.bulk.writers import TABLE_FORMATS, check_room, write_table
from endpoint_handlers.project.folders import Folder


def clean(text: str) -> str:
    """Texts that look the same get the same result."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    return text.strip()


def _usual_format(file: Path, destination: Destination) -> str:
    kind = kind_of(file)
    return "tsv" if kind == "txt" else "csv" if kind == "xlsx" and not destination.path else kind


class TextJob:
    unit = "row"

    def __init__(
        self, folder: Folder, files: list[Path], options: BulkOptions, batch: int | None
    ) -> None:
        self.batch, self.parameters = batch, options.parameters
        sample = folder.table("smoke")["inputs"]
        self.sample = sample[0] if isinstance(sample, list) else sample
        self.destination = Destination.choose(options, TABLE_FORMATS)
        files = list(dict.fromkeys(files))
        self._tables = {
            name: read_table(file, options.column, options)
            for name, file in zip(short_names(files, files), files, strict=True)
        }
        self.total = sum(table.count for table in self._tables.values())
        self._outputs = self._plan(files)
        protect(files, [self.destination.journal, *(file for file, _, _ in self._outputs)])
        for _, kind, tables in self._outputs:
            check_room(kind, sum(table.count for table in tables.values()))
        if blank := self.total - sum(table.texts for table in self._tables.values()):
            note(f"Rows with no text get no result: {blank:,} of {self.total:,}")
        self._new_columns: dict[str, Any] = {}

    def _plan(self, files: list[Path]) -> list[tuple[Path | None, str, dict[str, Table]]]:
        where = self.destination
        kinds = [where.format or _usual_format(file, where) for file in files]
        if not (where.path and where.is_folder):
            return [(where.path, kinds[0], self._tables)]
        outputs = zip(output_names(list(self._tables), kinds), kinds, self._tables, strict=True)
        return [(where.path / out, kind, {name: self._tables[name]}) for out, kind, name in outputs]

    def items(self) -> Iterator[Item]:
        for name, table in self._tables.items():
            source = f"{name}, {table.unit} "
            for number, _, cell, problem in table:
                if isinstance(cell, dict | list):
                    problem = "Its text is a JSON list or object, not a string"
                text = "" if cell is None else clean(str(cell))
                yield Item(source, number, text or None, len(text), problem)

    def fingerprint(self) -> str:
        """Of the rows as read, so that --column, --sheet and --encoding count too."""
        digest = hashlib.sha256()
        for table in self._tables.values():
            for _, values, text, problem in table:
                digest.update(ascii((values, text, problem)).encode())
        return digest.hexdigest()

    def to_result(self, reply: Any) -> Result:
        return to_columns(reply)

    def take(self, result: Result) -> None:
        self._new_columns.update(result)

    def deliver(self, results: Iterator[Result]) -> None:
        added = [*(name for name in self._new_columns if name != "error"), "error"]
        for file, kind, tables in self._outputs:
            own = list(dict.fromkeys(name for table in tables.values() for name in table.columns))
            names = new_names(["file"] * (len(tables) > 1) + added, own)
            rows = (_joined(name, table, results, names) for name, table in tables.items())
            write_table(file, kind, [*own, *names.values()], itertools.chain.from_iterable(rows))


def _joined(
    file: str, table: Table, results: Iterator[Result], names: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """An interrupted run has fewer results than rows."""
    for (_, values, _, _), result in zip(table, results, strict=False):
        result.setdefault("file", file)
        for name, column in names.items():
            values[column] = result.get(name)
        yield values
