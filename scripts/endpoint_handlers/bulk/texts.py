"""Rows in, and the same rows out with the results as new columns."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.columns import new_names, to_columns
from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.options import Destination, RunOptions
from endpoint_handlers.bulk.rows import InputRows, NamedColumn
from endpoint_handlers.bulk.runs import BulkRun
from endpoint_handlers.bulk.truth import TrueLabels
from endpoint_handlers.client.parameters import is_on
from endpoint_handlers.console import Failure, note
from endpoint_handlers.file_names import kind_of, output_names
from endpoint_handlers.outputs import protect
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.tables.delimited import ExcelCsv
from endpoint_handlers.tables.formats import TABLE_FORMATS, table_format, write_table
from endpoint_handlers.tables.table import Table

_SPLIT = "split_sentences"
_SENTENCE_COLUMNS = ("sentence_number", "sentence", "start", "end")
_LAST_COLUMNS = ("correct", "plain_text", "error")
_HTML = re.compile(r"(?:<|&lt;)(?:/p|/li|/div|br)\b", re.IGNORECASE)
_ROWS_GLANCED_AT = 100


def _usual_format(file: Path, destination: Destination) -> str:
    kind = kind_of(file)
    if kind not in TABLE_FORMATS:
        return "tsv"
    return "csv" if table_format(kind).is_binary and not destination.path else kind


def _by_sentence(result: ItemResult, cell: Any) -> list[ItemResult]:
    """A row for each sentence. A text with no sentences keeps one row."""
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


class TextRun(BulkRun):
    unit = "row"

    def __init__(self, folder: Folder, given: list[Path], options: RunOptions) -> None:
        super().__init__(folder, given, options)
        reason = f"is for speech, and {folder.name} takes text."
        refuse_options(reason, references=options.references)
        if options.each == "segment":
            raise Failure(f"--each segment {reason}")
        self.parameters = self.given_parameters
        if options.each and not is_on(self.parameters, _SPLIT):
            if self.parameters.get(_SPLIT) is not None:
                raise Failure(f"This output needs {_SPLIT}. Leave -p {_SPLIT} out.")
            self.parameters = self.parameters | {_SPLIT: True}
        self._splits = is_on(self.parameters, _SPLIT)
        if self._splits:
            refuse_options(
                "needs a label for each row, and not for each sentence.", truth=options.truth
            )
        self.destination = Destination.choose(options, TABLE_FORMATS)
        self._rows = rows = InputRows(folder, given, options.table, self.parameters)
        self.total, self._outputs = rows.total, self._plan()
        protect(given, [*(file for file, _, _ in self._outputs), self.destination.journal])
        self._true_labels = {
            name: NamedColumn(name, table, options.truth, "--truth")
            for name, table in rows.tables.items()
            if options.truth
        }
        self._truth = TrueLabels(self._typed_labels()) if options.truth else None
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
        if self._splits and "html" not in self.parameters:
            first = itertools.islice(self.items(), _ROWS_GLANCED_AT)
            if any(_HTML.search(str(item.content)) for item in first):
                note("Some texts look like HTML. -p html=true reads them so.")

    def items(self) -> Iterator[InputItem]:
        return self._rows.items()

    def fingerprint(self) -> str:
        return self._rows.fingerprint()

    def to_result(self, reply: Any) -> ItemResult:
        result = {"sentences": []} if self._splits and reply == [] else to_columns(reply)
        if self.options.each and "sentences" not in result:
            raise Failure("--each sentence needs sentences, and the model's reply holds none.")
        if self._truth:
            self._truth.check(result)
        return result

    def take(self, result: ItemResult) -> None:
        for part in _by_sentence(result, "") if self.options.each else [result]:
            self._new_columns.update(part)
        if self._truth:
            self._truth.learn_labels(result)

    def deliver(self, results: Iterator[ItemResult]) -> None:
        found = {*self._new_columns, "error", *(["correct"] if self._truth else [])}
        added = [name for name in self._new_columns if name not in _LAST_COLUMNS]
        added += [name for name in _LAST_COLUMNS if name in found]
        for file, kind, tables in self._outputs:
            own = list(dict.fromkeys(name for table in tables.values() for name in table.columns))
            names = new_names(["file"] * (len(tables) > 1) + added, own)
            rows = itertools.chain.from_iterable(
                self._joined(name, table, results, names) for name, table in tables.items()
            )
            excel, backup = self._excel(tables), not self.options.overwrite
            write_table(file, kind, [*own, *names.values()], rows, variant=excel, backup=backup)
        if self._truth:
            note(self._truth.report(self.total))

    def _excel(self, tables: dict[str, Table]) -> ExcelCsv | None:
        """Whoever's Excel saved the input with semicolons also expects them."""
        if not self.options.excel:
            return None
        semicolons = any(table.separator == ";" for table in tables.values())
        asked = self.options.decimal_comma
        return ExcelCsv(decimal_comma=semicolons if asked is None else asked)

    def _joined(
        self, file: str, table: Table, results: Iterator[ItemResult], names: dict[str, str]
    ) -> Iterator[dict[str, Any]]:
        """Each row with its result's columns. An interrupted run has fewer results than rows."""
        for (_, values, cell, _), result in zip(table, results, strict=False):
            if self._truth:
                result["correct"] = self._truth.add(self._true_labels[file].of(values), result)
            for part in _by_sentence(result, cell) if self.options.each else [result]:
                part.setdefault("file", file)
                yield values | {column: part.get(name) for name, column in names.items()}
