"""The rows of the input files, and what the model is asked for each."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.cache import content_hash
from endpoint_handlers.bulk.items import PAIR, RECORDING_COLUMNS, recording_item, text_item
from endpoint_handlers.client.parameters import SPLIT, is_on
from endpoint_handlers.console import Failure, note
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.sources import Source, distinct, short_names
from endpoint_handlers.tables.formats import read_table, require_texts
from endpoint_handlers.tables.header import is_blank, matching
from endpoint_handlers.tables.table import MissingColumn, Reading, Table, TableOptions, listed


class NamedColumn:
    """A column that an option names. JSON Lines may spell its key differently on each line."""

    def __init__(self, file: str, table: Table, name: str, option: str) -> None:
        self.keys = matching(table.columns, name)
        if table.count and not self.keys:
            names = listed(table.columns)
            raise Failure(f"{file} has no column {name!r} for {option}. Its columns are {names}.")

    def of(self, values: Mapping[str, Any]) -> Any:
        return next((values[key] for key in self.keys if not is_blank(values.get(key))), None)


def choose_reading(folder: Folder, options: TableOptions) -> Reading:
    verbatim = bool(folder.table("run").get("verbatim"))
    return Reading(**vars(options), verbatim=verbatim, recordings=folder.takes_audio)


def read_source(source: Source, reading: Reading) -> Table:
    """A column of recordings has one of several usual names. Lines of paths have none."""
    if not reading.recordings or reading.column or source.kind == "txt":
        return read_table(source, reading)
    failures = []
    for name in RECORDING_COLUMNS:
        try:
            return read_table(source, replace(reading, column=name))
        except MissingColumn as failure:
            failures.append(failure)
    raise failures[0]


class InputRows:
    def __init__(
        self,
        folder: Folder,
        files: Sequence[Path | Source],
        options: TableOptions,
        parameters: dict[str, Any],
        *,
        may_be_empty: bool = False,
    ) -> None:
        """One shard of several may be empty, as engines write them, but not the whole input."""
        files = self.distinct(list(map(Source.of, files)))
        self.reading = self.choose_reading(folder, options)
        self.sources = dict(zip(short_names(files), files, strict=True))
        self.tables = {name: self.read(source) for name, source in self.sources.items()}
        self.total = sum(table.count for table in self.tables.values())
        self.texts = sum(table.texts for table in self.tables.values())
        if not (self.texts or may_be_empty):
            require_texts(files[0], next(iter(self.tables.values())), self.reading)
        self._pairs = self.pair_columns(folder, parameters)

    def distinct(self, files: list[Source]) -> list[Source]:
        return distinct(files)

    def choose_reading(self, folder: Folder, options: TableOptions) -> Reading:
        return choose_reading(folder, options)

    def read(self, file: Source) -> Table:
        return read_source(file, self.reading)

    def pair_columns(self, folder: Folder, parameters: dict[str, Any]) -> dict[str, NamedColumn]:
        """The column of each file that holds the second text of a pair."""
        options = self.reading
        if not folder.table("run").get("pairs"):
            reason = f"needs a model that takes pairs, unlike {folder.name}."
            refuse_options(reason, pair_column=options.pair_column)
            return {}
        if is_on(parameters, SPLIT):
            reason = "cannot go with splitting into sentences."
            refuse_options(reason, pair_column=options.pair_column)
            return {}
        columns = {}
        for name, table in self.tables.items():
            unasked = matching(table.columns, PAIR) and not matching([options.column], PAIR)
            if options.pair_column or (unasked and self.sources[name].kind == "jsonl"):
                columns[name] = NamedColumn(
                    name, table, options.pair_column or PAIR, "--pair-column"
                )
            elif unasked:
                note(f"{name} has a column {PAIR}. To score pairs, add --pair-column {PAIR}.")
        return columns

    def items(self) -> Iterator[InputItem]:
        verbatim = self.reading.verbatim
        for name, table in self.tables.items():
            source, pair = f"{name}, {table.unit} ", self._pairs.get(name)
            for number, values, cell, problem in table.rows(pair.keys if pair else ()):
                if self.reading.recordings and not problem:
                    yield recording_item(source, number, cell, self.sources[name])
                else:
                    second = pair.of(values) if pair else None
                    yield text_item(source, number, cell, second, problem, verbatim=verbatim)

    def fingerprint(self) -> str:
        """A hash of the rows as read, so that --column, --sheet and --encoding count too."""
        digest = hashlib.sha256()
        if self.reading.recordings:
            for item in self.items():
                digest.update(recording_hash(item.problem or item.content))
            return digest.hexdigest()
        for name, table in self.tables.items():
            pair = self._pairs.get(name)
            for _, values, text, problem in table.rows(pair.keys if pair else ()):
                second = (pair.of(values),) if pair else ()
                digest.update(ascii((values, text, problem, *second)).encode())
        return digest.hexdigest() + (" verbatim" if self.reading.verbatim else "")


def recording_hash(content: Any) -> bytes:
    """One at an address counts by that alone, since reading it would double the download."""
    try:
        return content_hash(str(content) if isinstance(content, Source) else content)
    except OSError:  # it fails alone, later
        return b""
