"""Recordings in, and transcripts or subtitles out."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.options import Destination, RunOptions
from endpoint_handlers.bulk.recordings import (
    OUTPUT_FORMATS,
    SUBTITLES,
    find_recordings,
    with_samples,
)
from endpoint_handlers.bulk.references import References
from endpoint_handlers.bulk.rows import recording_hash
from endpoint_handlers.bulk.runs import BulkRun, Shard
from endpoint_handlers.client import transcripts
from endpoint_handlers.console import Failure, warn
from endpoint_handlers.file_names import fits, output_names
from endpoint_handlers.outputs import write_text
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.cells import to_json
from endpoint_handlers.tables.delimited import ExcelCsv
from endpoint_handlers.tables.formats import TABLE_FORMATS, write_table

_SEGMENT_COLUMNS = ("segment_number", *transcripts.SEGMENT_FIELDS)
_LABELS = ("speaker", "language")  # these columns appear only if a reply has them


def _choose_format(destination: Destination, files: int, *, each: bool) -> str:
    if each and (destination.is_folder or destination.format not in (None, *TABLE_FORMATS)):
        raise Failure("--each segment writes one table. Name it, as in --out lines.xlsx.")
    several = each or (files > 1 and not destination.is_folder)
    kind = destination.format or ("tsv" if several else "txt")
    if destination.is_folder and kind in TABLE_FORMATS:
        raise Failure(f"A table is one file. Name it, as in --out transcripts.{kind}.")
    if several and kind == "json" and destination.path is None:
        return "jsonl"
    if several and kind not in TABLE_FORMATS:
        raise Failure(f"{files} recordings cannot share one {kind} file. Give --out a folder.")
    return kind


class SpeechRun(BulkRun):
    unit = "file"

    def __init__(
        self,
        folder: Folder,
        given: list[Source],
        options: RunOptions,
        outputs: list[Path] | None = None,
    ) -> None:
        super().__init__(folder, given, options, outputs)
        refuse_options("is for tables.", column=options.table.column, keep=options.keep or None)
        self.destination = where = Destination.choose(options, OUTPUT_FORMATS)
        self._items = find_recordings(given)
        self._files = [Path(str(item.content)) for item in self._items]
        self._names = [item.name for item in self._items]
        self.total = len(self._files)
        self._kind = _choose_format(where, self.total, each=bool(options.each))
        self._layout, parameters = transcripts.split_layout(with_samples(self.given_parameters))
        timed = options.each or where.format in ("json", *SUBTITLES)
        by_word = self._kind in SUBTITLES and folder.table("run").get("word_times")
        times = {"return_timestamps": "word" if by_word else True} if timed else {}
        self.parameters = times | parameters
        self._references = None
        if options.references:
            named = dict(zip(self._files, self._names, strict=True))
            self._references = References(options.references.expanduser(), named, options.table)
        self._outputs: Sequence[Path | None] = outputs or [where.path]
        if where.path and where.is_folder:
            self._name_outputs(where.path, outputs)
        inputs = self._files + (self._references.files if self._references else [])
        pairs = zip(self._outputs, self._items, strict=False)
        self.protect(inputs, [file for file, item in pairs if not item.problem])
        self._rates: list[float | None] = []
        self._found: dict[str, Any] = {}  # the results' keys, in order

    def _name_outputs(self, folder: Path, given: list[Path] | None) -> None:
        names = output_names(self._names, [self._kind] * self.total)
        self._outputs = files = given or [folder / name for name in names]
        for index, file in enumerate(files):
            if not fits(file.name):
                problem = f"Its name is too long to end in .{self._kind}. Shorten it"
                self._items[index] = self._items[index]._replace(problem=problem)

    def read(self) -> None:
        """A recording is read when its turn comes."""

    def expect(self, example: ItemResult) -> None:
        """A shard's outputs are not tables, so they have no columns to agree on."""

    def shards(self) -> list[Shard]:
        sources = [Source.of(item.content).absolute() for item in self._items]
        files = [file.absolute() for file in self._outputs if file]
        size = self.folder.table("run").get("batch") or 1
        starts = range(0, self.total, size)
        return [Shard(sources[at : at + size], files[at : at + size]) for at in starts]

    def items(self) -> list[InputItem]:
        return self._items

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for item in self._items:
            digest.update(os.fsencode(item.name) + b"\0" + recording_hash(item.content))
        return digest.hexdigest()

    def check(self, result: ItemResult) -> None:
        if self._kind in SUBTITLES or self.options.each:
            transcripts.require_times(result)

    def take(self, result: ItemResult) -> None:
        index, done = len(self._rates), "error" not in result
        self._rates.append(None)
        if done and self._references:
            self._rates[index] = self._references.score(self._files[index], result["text"])
        for row in self._rows(result):
            self._found.update(row)
        if result.get("truncated"):
            warn(f"{self._names[index]} reached the token limit, so some words are missing.")
        if done and self.destination.is_folder:
            self._write(self._outputs[index], result)

    def _write(self, file: Path | None, result: ItemResult) -> None:
        if self._kind in SUBTITLES:
            by_word = str(self.parameters["return_timestamps"]).lower() == "word"
            text = transcripts.subtitles(result, self._kind, self._layout, by_word=by_word)
        else:
            text = to_json(result) if self._kind == "json" else transcripts.spoken_text(result)
            text += "\n"
        write_text(file, text, backup=not self.options.overwrite)

    def _rows(self, result: ItemResult) -> list[ItemResult]:
        if self.options.each:
            return transcripts.segment_rows(result)
        chunks = self._kind == "jsonl" or bool(self.parameters.get("return_timestamps"))
        return [transcripts.table_row(result, chunks=chunks)]

    def _columns(self) -> list[str]:
        first = _SEGMENT_COLUMNS if self.options.each else ()
        shown = [name for name in first if name not in _LABELS or name in self._found]
        others = [name for name in self._found if name != "error"]
        last = ["wer", "error"] if self._references else ["error"]
        return list(dict.fromkeys(["file", *shown, "text", *others, *last]))

    def deliver(self, results: Iterator[ItemResult]) -> None:
        options, path = self.options, self.destination.path
        if self._kind in TABLE_FORMATS:
            columns = self._columns()
            rows = (
                {name: (row | {"file": file, "wer": rate}).get(name) for name in columns}
                for file, rate, result in zip(self._names, self._rates, results, strict=False)
                for row in self._rows(result)
            )
            excel = ExcelCsv(decimal_comma=bool(options.decimal_comma)) if options.excel else None
            write_table(
                path, self._kind, columns, rows, variant=excel, backup=not options.overwrite
            )
        elif not self.destination.is_folder and "error" not in (result := next(results)):
            self._write(path, result)
        if self._references:
            self._references.report(self.total)
