"""A .txt file: a text on each line, or else a table. Results are written as TSV."""

from collections.abc import Iterator

from endpoint_handlers.sources import Source
from endpoint_handlers.tables.delimited import Tsv, read_delimited, split_head
from endpoint_handlers.tables.header import DEFAULT_COLUMN, filled
from endpoint_handlers.tables.table import Reading, Row, SpooledTable, Table
from endpoint_handlers.tables.text_files import TextFile


def _plain_lines(file: TextFile, reading: Reading) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if text := line.removesuffix("\n") if reading.verbatim else line.strip():
            yield number, {DEFAULT_COLUMN: text}, text, None


class PlainText(Tsv):
    def read(self, source: Source, reading: Reading) -> Table:
        if reading.wanted != DEFAULT_COLUMN or reading.header:
            return super().read(source, reading)
        file = TextFile.open(source, reading.encoding)
        split = split_head(file, "\t", reading)  # Excel's "Unicode Text" is a table
        if split.header is None or filled(split.names) < 2:
            return SpooledTable(_plain_lines(file, reading), reading)
        return read_delimited(file, split, reading)
