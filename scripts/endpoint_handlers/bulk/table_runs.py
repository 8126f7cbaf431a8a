"""Rows in, and the same rows out with the results as new columns."""

import functools
import itertools
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.columns import SENTENCE_COLUMNS, by_sentence, in_column_order, new_names
from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.label_sets import TrueLabelSets
from endpoint_handlers.bulk.options import Destination, RunOptions
from endpoint_handlers.bulk.recordings import with_samples
from endpoint_handlers.bulk.rows import InputRows, NamedColumn, choose_reading, read_source
from endpoint_handlers.bulk.runs import BulkRun, Shard
from endpoint_handlers.bulk.table_outputs import (
    PARQUET,
    check_columns,
    kept_columns,
    plan_outputs,
    write_output,
)
from endpoint_handlers.bulk.truth import TrueLabels
from endpoint_handlers.client import transcripts
from endpoint_handlers.client.parameters import SPLIT, is_on
from endpoint_handlers.console import Failure, note
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.sources import Source, distinct, short_names
from endpoint_handlers.tables.formats import TABLE_FORMATS
from endpoint_handlers.tables.header import matching
from endpoint_handlers.tables.table import Values

_HTML = re.compile(r"(?:<|&lt;)(?:/p|/li|/div|br)\b", re.IGNORECASE)
_ROWS_GLANCED_AT = 100


class TableRun(BulkRun):
    unit = "row"

    def __init__(
        self,
        folder: Folder,
        given: list[Source],
        options: RunOptions,
        outputs: list[Path] | None = None,
    ) -> None:
        super().__init__(folder, given, options, outputs)
        self.parameters = self.choose_parameters()
        self.destination = Destination.choose(options, TABLE_FORMATS)
        files = distinct(given)
        self._sources = dict(zip(short_names(files), files, strict=True))
        self._outputs = plan_outputs(self._sources, self.destination)
        if outputs:
            self._outputs = [self._outputs[0]._replace(file=outputs[0])]
        self.protect((source.path for source in given), [one.file for one in self._outputs])
        self._new_columns: dict[str, Any] = {}
        self._types = None
        if any(output.kind == PARQUET for output in self._outputs):
            from endpoint_handlers.tables.arrow_types import ColumnTypes  # it loads pyarrow

            self._types = ColumnTypes()

    @abstractmethod
    def choose_parameters(self) -> dict[str, Any]: ...

    @abstractmethod
    def parts(self, result: ItemResult, cell: Any) -> list[ItemResult]:
        """The new columns of each row that a source row becomes. There is at least one."""

    def read(self) -> None:
        files, options = list(self._sources.values()), self.options
        self._rows = rows = InputRows(
            self.folder, files, options.table, self.parameters, may_be_empty=self.is_shard
        )
        self.total = rows.total
        one_parquet = not self.destination.is_folder and self._outputs[0].kind == PARQUET
        check_columns(rows.tables, options.keep, one_parquet=one_parquet)
        if blank := self.total - rows.texts:
            wanted = "recording" if self.folder.takes_audio else "text"
            note(f"Rows with no {wanted} get no result: {blank:,} of {self.total:,}")

    def shards(self) -> list[Shard]:
        reading = choose_reading(self.folder, self.options.table)
        typed = {name: one for name, one in self._sources.items() if one.kind == PARQUET}
        footers = {name: read_source(source, reading) for name, source in typed.items()}
        check_columns(footers, self.options.keep, one_parquet=False)
        return [
            Shard([source.absolute() for source in sources.values()], [file.absolute()])
            for file, _, sources in self._outputs
            if file
        ]

    def items(self) -> Iterator[InputItem]:
        return self._rows.items()

    def fingerprint(self) -> str:
        return self._rows.fingerprint()

    def expect(self, example: ItemResult) -> None:
        parts = self.parts(example, "")
        for part in parts:
            self._new_columns.update(part)
        if self._types:
            self._types.add(parts)

    def take(self, result: ItemResult) -> None:
        self.expect(result)

    def deliver(self, results: Iterator[ItemResult]) -> None:
        added = in_column_order(self._new_columns)
        for output in self._outputs:
            tables = [self._rows.tables[name] for name in output.sources]
            own = kept_columns(tables, self.options.keep)
            # The results' own `file`, if they have one, takes the place of the source's name.
            names = new_names(dict.fromkeys(["file"] * (len(tables) > 1) + added), own)
            joined = functools.partial(self.joined, results)
            write_output(output, tables, own, names, joined, self._types, self.options)

    def joined(
        self, results: Iterator[ItemResult], file: str, columns: Sequence[str]
    ) -> Iterator[tuple[Values, list[ItemResult]]]:
        """An interrupted run has fewer results than rows."""
        rows = self._rows.tables[file].rows(columns)
        for (_, values, cell, _), result in zip(rows, results, strict=False):
            parts = self.parts(result, cell)
            for part in parts:
                part.setdefault("file", file)
            yield values, parts


class TextRun(TableRun):
    _truth: TrueLabels | None = None

    def choose_parameters(self) -> dict[str, Any]:
        options, parameters = self.options, self.given_parameters
        reason = f"is for speech, and {self.folder.name} takes text."
        refuse_options(reason, references=options.references)
        if options.each == "segment":
            raise Failure(f"--each segment {reason}")
        if options.each and not is_on(parameters, SPLIT):
            if parameters.get(SPLIT) is not None:
                raise Failure(f"This output needs {SPLIT}. Leave -p {SPLIT} out.")
            parameters = parameters | {SPLIT: True}
        if is_on(parameters, SPLIT):
            reason = "needs a label for each row, and not for each sentence."
            refuse_options(reason, truth=options.truth)
        # `plain_text` is the whole advert too, so --keep leaves it out unless it is named.
        self._repeats_text = not options.keep or bool(matching(options.keep, "plain_text"))
        return parameters

    def read(self) -> None:
        super().read()
        if truth := self.options.truth:
            self._true_labels = {
                name: NamedColumn(name, table, truth, "--truth")
                for name, table in self._rows.tables.items()
            }
            if all(label is None for label in self._typed_labels()):
                raise Failure("The column of --truth is empty.")
            self._truth = TrueLabels(self._typed_labels())
            self._new_columns["correct"] = None
            if self._types:
                self._types.add([{"correct": True}])
        if self.options.each:
            self._new_columns.update(dict.fromkeys(SENTENCE_COLUMNS))
            if not (self.options.keep or self.is_shard):
                note("Each sentence's row repeats its whole text. --keep chooses the columns.")
        if is_on(self.parameters, SPLIT) and "html" not in self.parameters:
            first = itertools.islice(self.items(), _ROWS_GLANCED_AT)
            if any(_HTML.search(str(item.content)) for item in first):
                note("Some texts look like HTML. -p html=true reads them so.")

    def _typed_labels(self) -> Iterator[Any]:
        for name, column in self._true_labels.items():
            yield from (column.of(row[1]) for row in self._rows.tables[name].rows(column.keys))

    def _truth_for(self, result: ItemResult) -> TrueLabels | None:
        """Only a result shows that the head is multi-label."""
        is_multi = "label" in result and isinstance(result.get("labels"), list)
        if is_multi and type(self._truth) is TrueLabels:
            self._truth = TrueLabelSets(self._typed_labels())
        return self._truth

    def parts(self, result: ItemResult, cell: Any) -> list[ItemResult]:
        if not self.options.each:
            return [result]
        return by_sentence(result, cell, plain_text=self._repeats_text)

    def check(self, result: ItemResult) -> None:
        if self.options.each and "sentences" not in result:
            raise Failure("--each sentence needs sentences, and the model's reply holds none.")
        if self._truth and (truth := self._truth_for(result)):
            truth.check(result)

    def take(self, result: ItemResult) -> None:
        super().take(result)
        if self._truth and (truth := self._truth_for(result)):
            truth.learn_labels(result)

    def joined(
        self, results: Iterator[ItemResult], file: str, columns: Sequence[str]
    ) -> Iterator[tuple[Values, list[ItemResult]]]:
        if not self._truth:
            yield from super().joined(results, file, columns)
            return
        typed = self._true_labels[file]
        for values, (result,) in super().joined(results, file, [*columns, *typed.keys]):
            yield values, [result | {"correct": self._truth.add(typed.of(values), result)}]

    def deliver(self, results: Iterator[ItemResult]) -> None:
        super().deliver(results)
        if self._truth:
            note(self._truth.report(self.total))


class RecordingTableRun(TableRun):
    """A table with a column of recordings, or of their paths."""

    def choose_parameters(self) -> dict[str, Any]:
        reason = "needs the recordings as files, and not in a table."
        refuse_options(reason, references=self.options.references)
        times = {"return_timestamps": True} if self.options.each else {}
        return times | with_samples(self.given_parameters)

    def read(self) -> None:
        super().read()
        if self.options.each and not self.options.keep:
            first = next((item for item in self.items() if item.content is not None), None)
            if first and isinstance(first.content, bytes):
                raise Failure("Each segment's row would repeat its whole recording. Add --keep.")

    def parts(self, result: ItemResult, cell: Any) -> list[ItemResult]:
        if self.options.each:
            return transcripts.segment_rows(result)
        return [transcripts.table_row(result, chunks=is_on(self.parameters, "return_timestamps"))]

    def check(self, result: ItemResult) -> None:
        if self.options.each:
            transcripts.require_times(result)
