"""Rows in, and the same rows out with the results as new columns."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk import earlier_runs
from endpoint_handlers.bulk.blocks import Item
from endpoint_handlers.bulk.columns import new_names, to_columns
from endpoint_handlers.bulk.journal import Result
from endpoint_handlers.bulk.notes import note
from endpoint_handlers.bulk.options import BulkOptions, Destination, kind_of
from endpoint_handlers.bulk.rows import Column, Rows
from endpoint_handlers.bulk.truth import Truth
from endpoint_handlers.console import Failure
from endpoint_handlers.outputs import output_names, protect
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.tables.cells import TABLE_FORMATS, ExcelCsv, write_table
from endpoint_handlers.tables.table import Table

_SENTENCE_COLUMNS = ("sentence_number", "sentence", "start", "end")
_LAST_COLUMNS = ("correct", "plain_text", "error")
_HTML = re.compile(r"(?:<|&lt;)(?:/p|/li|/div|br)\b", re.IGNORECASE)
_ROWS_GLANCED_AT = 100


def _usual_format(file: Path, destination: Destination) -> str:
    kind = kind_of(file)
    return "tsv" if kind == "txt" else "csv" if kind == "xlsx" and not destination.path else kind


def _by_sentence(result: Result, cell: Any) -> list[Result]:
    """An advert with no sentences keeps one row."""
    shared = {name: result[name] for name in _LAST_COLUMNS if name in result}
    # The model got the cell trimmed, and offsets are of more use in the cell itself.
    trimmed = 0 if "plain_text" in result else len(str(cell)) - len(str(cell).lstrip())
    return [
        {
            "sentence_number": number,
            "sentence": sentence["text"],
            "start": sentence["start"] + trimmed,
            "end": sentence["end"] + trimmed,
            **to_columns(sentence["scores"]),
            **shared,
        }
        for number, sentence in enumerate(result.get("sentences", ()), 1)
    ] or [shared]


class TextJob:
    unit = "row"

    def __init__(
        self, folder: Folder, files: list[Path], options: BulkOptions, batch: int | None
    ) -> None:
        if options.each == "segment":
            raise Failure(f"--each segment is for speech, and {folder.name} takes text.")
        if options.each:
            options = options.with_default("split_sentences")
        if options.is_on("split_sentences"):
            options.refuse("needs a label for each row, and not for each sentence.", "truth")
        self._folder, self._files, self._options = folder, files, options
        self.batch, self.parameters = batch, options.parameters
        sample = folder.table("smoke")["inputs"]
        self.sample = sample[0] if isinstance(sample, list) else sample
        self.destination = Destination.choose(options, TABLE_FORMATS)
        self._rows = rows = Rows(folder, files, options)
        self.total, self._outputs = rows.total, self._plan()
        protect(files, [*(file for file, _, _ in self._outputs), self.destination.journal])
        self._true_labels = {
            name: Column(name, table, options.truth, "--truth")
            for name, table in rows.tables.items()
            if options.truth
        }
        self._truth = Truth(self._typed_labels()) if options.truth else None
        self._remark_on_input()
        self._new_columns: dict[str, Any] = dict.fromkeys(_SENTENCE_COLUMNS if options.each else ())

    def _plan(self) -> list[tuple[Path | None, str, dict[str, Table]]]:
        where, tables = self.destination, self._rows.tables
        kinds = [where.format or _usual_format(file, where) for file in self._rows.files]
        if not (where.path and where.is_folder):
            return [(where.path, kinds[0], tables)]
        outputs = zip(output_names(list(tables), kinds), kinds, tables, strict=True)
        return [(where.path / out, kind, {name: tables[name]}) for out, kind, name in outputs]

    def _typed_labels(self) -> Iterator[Any]:
        for name, column in self._true_labels.items():
            yield from (column.of(values) for _, values, _, _ in self._rows.tables[name])

    def _remark_on_input(self) -> None:
        if blank := self.total - sum(table.texts for table in self._rows.tables.values()):
            note(f"Rows with no text get no result: {blank:,} of {self.total:,}")
        if self._options.is_on("split_sentences") and "html" not in self.parameters:
            first = itertools.islice(self.items(), _ROWS_GLANCED_AT)
            if any(_HTML.search(str(item.content)) for item in first):
                note("Some texts look like HTML. -p html=true reads them so.")

    def items(self) -> Iterator[Item]:
        return self._rows.items()

    def fingerprint(self) -> str:
        return self._rows.fingerprint()

    def as_version(self, version: int) -> earlier_runs.Run:
        rows = Rows(self._folder, self._files, self._options, version=version)
        return earlier_runs.Run({"input": rows.fingerprint()}, rows.items())

    def to_result(self, reply: Any) -> Result:
        splits = self._options.is_on("split_sentences")
        result = {"sentences": []} if splits and reply == [] else to_columns(reply)
        if self._options.each and "sentences" not in result:
            raise Failure("--each sentence needs sentences, and the model's reply holds none.")
        if self._truth:
            self._truth.check(result)
        return result

    def take(self, result: Result) -> None:
        for part in _by_sentence(result, "") if self._options.each else [result]:
            self._new_columns.update(part)
        if self._truth:
            self._truth.learn_labels(result)

    def deliver(self, results: Iterator[Result]) -> None:
        found = {*self._new_columns, "error", *(["correct"] if self._truth else [])}
        added = [name for name in self._new_columns if name not in _LAST_COLUMNS]
        added += [name for name in _LAST_COLUMNS if name in found]
        for file, kind, tables in self._outputs:
            own = list(dict.fromkeys(name for table in tables.values() for name in table.columns))
            names = new_names(["file"] * (len(tables) > 1) + added, own)
            rows = itertools.chain.from_iterable(
                self._joined(name, table, results, names) for name, table in tables.items()
            )
            excel, backup = self._excel(tables), not self._options.overwrite
            write_table(file, kind, [*own, *names.values()], rows, excel=excel, backup=backup)
        if self._truth:
            note(self._truth.report(self.total))

    def _excel(self, tables: dict[str, Table]) -> ExcelCsv | None:
        """Whoever's Excel saved the input with semicolons also expects them."""
        if not self._options.excel:
            return None
        semicolons = any(table.separator == ";" for table in tables.values())
        asked = self._options.decimal_comma
        return ExcelCsv(semicolons if asked is None else asked)

    def _joined(
        self, file: str, table: Table, results: Iterator[Result], names: dict[str, str]
    ) -> Iterator[dict[str, Any]]:
        """An interrupted run has fewer results than rows."""
        for (_, values, cell, _), result in zip(table, results, strict=False):
            if self._truth:
                result["correct"] = self._truth.add(self._true_labels[file].of(values), result)
            for part in _by_sentence(result, cell) if self._options.each else [result]:
                part.setdefault("file", file)
                yield values | {column: part.get(name) for name, column in names.items()}
