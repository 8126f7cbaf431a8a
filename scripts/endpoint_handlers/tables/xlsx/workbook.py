"""The .xlsx format, and reading a workbook a row at a time."""

import contextlib
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from endpoint_handlers.console import Failure
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.cells import to_grid
from endpoint_handlers.tables.header import Cells, filled, matching
from endpoint_handlers.tables.table import Reading, Table, Values, from_grid, no_header
from endpoint_handlers.tables.xlsx.merged_cells import filled_down, find_merged
from endpoint_handlers.tables.xlsx.number_formats import as_code
from endpoint_handlers.tables.xlsx.workbook_writer import write_workbook

# Excel's escape of an underscore, a control code, a surrogate or a noncharacter. No program escapes
# a letter, so `_x0041_` is text, from a writer such as pandas that leaves its underscore as it is.
_ESCAPE = re.compile(r"_x(?i:00[57]F|00[0189][0-9A-F]|D[89A-F][0-9A-F]{2}|FFF[EF])_")
_OLE = b"\xd0\xcf\x11\xe0"  # how an .xls file starts, and any workbook with a password


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        """openpyxl's method drops every `x005F_`, so text could not be told from an escape."""
        if (part := self.package.find(SHARED_STRINGS)) is None:
            return
        with self.archive.open(part.PartName[1:]) as source:
            for _, node in iterparse(source):
                if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                    text: Any = Text.from_tree(node)
                    self.shared_strings.append(text.content)
                    node.clear()


def _cells(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs write wrong ones
    return iter(sheet.iter_rows())


def _is_formula(cell: Any) -> bool:
    return hasattr(cell, "ref") or (isinstance(cell, str) and cell.startswith("="))


def _result(formula: Any, saved: Any) -> Any:
    if saved.value is not None or saved.data_type == "str":  # the latter is an empty text
        return saved.value
    return getattr(formula, "text", None) if hasattr(formula, "ref") else formula


def _what_else(stream: BinaryIO) -> str:
    stream.seek(0)
    start = stream.read(len(_OLE))
    if start == _OLE:
        return "it has a password, or the old .xls format. Save it as .xlsx, with no password"
    if start.startswith(b"PK"):
        return "it is cut off. Copy it again"
    return "it is another kind of file. If it is CSV, give it that ending"


class Workbook:
    is_binary = True
    reader: type[ExcelReader] = _Reader

    def unescaped(self, text: str) -> str:
        text = _ESCAPE.sub(lambda found: unescape(found[0]), text)
        # An emoji is escaped as two halves, and UTF-16 joins them.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def number(self, value: float, cell: Any) -> float | str:
        return as_code(value, cell.number_format) or value

    def merged_ranges(self, sheet: Any) -> list[Any]:
        with sheet._get_source() as xml:
            return find_merged(xml)

    def _shown(self, value: Any, cell: Any) -> Any:
        if isinstance(value, str):
            return (self.unescaped(value) if "_x" in value else value).replace("\r\n", "\n")
        return self.number(value, cell) if type(value) in (int, float) else value

    @contextlib.contextmanager
    def _open(self, source: Source, *, results: bool) -> Iterator[Any]:
        with source.open() as stream:
            try:
                reader = self.reader(stream, read_only=True, data_only=results)
                reader.read()
                with contextlib.closing(reader.wb) as book:
                    yield book
            except Failure:
                raise
            except Exception as error:
                cause = f"cannot be read as a workbook ({error})"
                raise Failure(f"{source} {cause}. Save it as .xlsx, with no password.") from error

    def _rows(self, source: Source, sheet: Any) -> Iterator[Cells]:
        """A formula gives its saved result, or itself where no spreadsheet has worked it out."""
        with contextlib.ExitStack() as stack:
            results = None  # opened at the first formula, as it doubles the reading
            for index, cells in enumerate(_cells(sheet)):
                values = [cell.value for cell in cells]
                if results is None and any(map(_is_formula, values)):
                    book = stack.enter_context(self._open(source, results=True))
                    results = itertools.islice(_cells(book[sheet.title]), index, None)
                if results is not None:
                    values = list(map(_result, values, next(results)))
                yield [self._shown(*pair) for pair in zip(values, cells, strict=False)]

    def _read(self, source: Source, book: Any, reading: Reading) -> Table:
        name = reading.sheet
        titles = [sheet.title for sheet in book.worksheets]
        visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if not (name or visible):
            raise Failure(f"{source} has no visible sheet of cells. --sheet names a hidden one.")
        if not (chosen := matching(titles, name) if name else visible):
            raise Failure(f"{source} has no sheet {name!r}. It has {', '.join(map(repr, titles))}.")
        heads = {
            title: list(itertools.islice(self._rows(source, book[title]), reading.head_rows))
            for title in chosen
        }
        headers = {title: reading.find_header(head) for title, head in heads.items()}
        found = {title: header for title, header in headers.items() if header is not None}
        if not found:
            raise no_header(
                source, reading, max(heads.values(), key=lambda head: sum(map(filled, head)))
            )
        if len(found) > 1:
            sheets = ", ".join(map(repr, found))
            raise Failure(f"{source} has the column on the sheets {sheets}. Name one with --sheet.")
        ((title, header),) = found.items()
        reading.note_rows_above(source, heads[title], header)
        grid = itertools.islice(enumerate(self._rows(source, book[title]), 1), header, None)
        # A name that is merged down from the header is no row's value.
        merged = [one for one in self.merged_ranges(book[title]) if one.min_row > header + 1]
        return from_grid(source, filled_down(grid, merged), reading, separator=None)

    def read(self, source: Source, reading: Reading) -> Table:
        with source.open() as stream:
            if not zipfile.is_zipfile(stream):
                raise Failure(f"{source} cannot be read as a workbook: {_what_else(stream)}.")
        # openpyxl warns of styles and features that it drops, and only values are wanted.
        with warnings.catch_warnings(action="ignore"), self._open(source, results=False) as book:
            return self._read(source, book, reading)

    def write(self, stream: BinaryIO, columns: Sequence[str], rows: Iterable[Values]) -> None:
        write_workbook(stream, to_grid(columns, rows))
