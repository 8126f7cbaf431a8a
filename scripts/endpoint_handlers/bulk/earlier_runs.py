"""Finish a run whose resume file is of an earlier version.

Those releases misread some inputs, and the file knows its input only by a hash of the rows as read.
So the input is read once more as it was then, which shows that it has not changed and what the
model was asked. A result is kept where the model would be asked the same today.
A class here differs from today's as the version in its name did.
"""

import contextlib
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape

from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.journal import ItemResult, Journal
from endpoint_handlers.bulk.rows import InputRows, NamedColumn
from endpoint_handlers.bulk.runs import BulkRun
from endpoint_handlers.console import Failure
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.formats import TableFormat, read_table
from endpoint_handlers.tables.header import Cells, filled, matching, width
from endpoint_handlers.tables.json_lines import JsonLines
from endpoint_handlers.tables.table import Reading, Table, TableOptions
from endpoint_handlers.tables.xlsx.workbook import Workbook

_RECORDED_FACTS = ("input", "parameters", "model", "weights", "settings", "address")


class _Workbook2(Workbook):
    reader = ExcelReader

    def unescaped(self, text: str) -> str:
        return unescape(text)

    def merged_ranges(self, sheet: Any) -> list[Any]:
        return []


class _Workbook1(_Workbook2):
    def number(self, value: float, cell: Any) -> float:
        return value


class _JsonLines1(JsonLines):
    def parse(self, line: str) -> Any:
        try:
            return json.loads(line)
        except RecursionError as error:
            raise ValueError from error


class _Reading1(Reading):
    def find_header(self, head: Sequence[Cells]) -> int | None:
        rows = [index for index, cells in enumerate(head) if matching(cells, self.wanted)]
        if self.column is None:
            rows = [i for i in rows if i == 0 or filled(head[i - 1]) < filled(head[i])]
            rows = [i for i in rows if not any(str(cell).strip().isdecimal() for cell in head[i])]
        return max(rows, key=lambda index: width(head[index]), default=None)


class _Rows2(InputRows):
    def distinct(self, files: list[Source]) -> list[Source]:
        return list(dict.fromkeys(files))

    def read(self, file: Source) -> Table:
        variant = _Workbook2() if file.kind == "xlsx" else None
        return read_table(file, self.reading, variant=variant)


class _Rows1(_Rows2):
    def choose_reading(self, folder: Folder, options: TableOptions) -> Reading:
        return _Reading1(column=options.column, sheet=options.sheet, encoding=options.encoding)

    def read(self, file: Source) -> Table:
        """Quotes enclosed cells unless that failed, however many rows they joined."""
        variants: dict[str, TableFormat] = {"xlsx": _Workbook1(), "jsonl": _JsonLines1()}
        variant = variants.get(file.kind)
        try:
            return read_table(file, replace(self.reading, quotes=True), variant=variant)
        except Failure:
            return read_table(file, replace(self.reading, quotes=False), variant=variant)

    def pair_columns(self, folder: Folder, parameters: dict[str, Any]) -> dict[str, NamedColumn]:
        return {}


def _as_version(bulk: BulkRun, version: int) -> tuple[dict[str, Any], Iterable[InputItem]]:
    """The facts that this version would have described otherwise, and the items that it read."""
    if not bulk.folder.takes_audio:
        kind = _Rows1 if version == 1 else _Rows2
        with contextlib.redirect_stderr(io.StringIO()):  # today's reading has made its remarks
            rows = kind(bulk.folder, bulk.given, bulk.options.table, bulk.parameters)
        return {"input": rows.fingerprint()}, rows.items()
    timed = {"return_timestamps": True} if "return_timestamps" in bulk.parameters else {}
    return {"parameters": timed | bulk.given_parameters} if version == 1 else {}, bulk.items()


class EarlierRuns:
    """The sections of a journal that earlier versions wrote."""

    def __init__(self, bulk: BulkRun, journal: Journal) -> None:
        self._journal = journal
        self._runs = {version: _as_version(bulk, version) for version in journal.earlier}

    def require(self, facts: dict[str, Any]) -> None:
        """Refuse to resume a run that differed in these facts, as far as it recorded them."""
        for version, section in self._journal.earlier.items():
            then = facts | self._runs[version][0]
            recorded = {name: then[name] for name in facts if name in _RECORDED_FACTS}
            if version == 1 and "model" in facts:  # with the block size, which may now differ
                recorded["model"] = [facts["model"], section.run["model"][1]]
            self._journal.require(section, recorded)

    def with_results(self, items: Iterator[InputItem]) -> Iterator[InputItem]:
        for version, (_, earlier) in reversed(self._runs.items()):
            items = _with_results(items, earlier, self._journal.results(version))
        return items


def _with_results(
    items: Iterable[InputItem], earlier: Iterable[InputItem], results: Iterable[ItemResult]
) -> Iterator[InputItem]:
    """Both readings go through the same files in order, but either may have rows of its own."""
    answered = zip(earlier, results, strict=False)
    then, result = next(answered, (None, None))
    sources = set()
    for item in items:
        sources.add(item.source)
        while then and then.source in sources and _is_before(then, item):
            then, result = next(answered, (None, None))
        yield item._replace(known=result) if then == item else item


def _is_before(then: InputItem, item: InputItem) -> bool:
    return then.source != item.source or int(then.place or 0) < int(item.place or 0)
