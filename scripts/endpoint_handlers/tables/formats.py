"""The formats of tables, by their files' ending. A new one needs a class, and a line here."""

import pkgutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

from endpoint_handlers.console import Failure
from endpoint_handlers.outputs import compressing, writing
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.table import Reading, SpooledTable, Table, Values

# Each is imported on first use, since its library may be slow to load.
INPUT_FORMATS = {
    "txt": "plain_text:PlainText",
    "csv": "delimited:Csv",
    "tsv": "delimited:Tsv",
    "jsonl": "json_lines:JsonLines",
    "xlsx": "xlsx.workbook:Workbook",
    "parquet": "parquet.writer:Parquet",
}
TABLE_FORMATS = tuple(kind for kind in INPUT_FORMATS if kind != "txt")  # those for results


class TableFormat(Protocol):
    is_binary: bool  # so it cannot go to standard output

    def read(self, source: Source, reading: Reading) -> Table: ...

    def write(self, stream: BinaryIO, columns: Sequence[str], rows: Iterable[Values]) -> None: ...


def table_format(kind: str) -> TableFormat:
    return pkgutil.resolve_name(f"{__package__}.{INPUT_FORMATS[kind]}")()


def is_compressible(kind: str) -> bool:
    return kind in TABLE_FORMATS and not table_format(kind).is_binary


def read_table(
    file: Path | Source, reading: Reading, *, variant: TableFormat | None = None
) -> Table:
    """`variant` reads it in place of the format that its ending names."""
    source = Source.of(file)
    if source.kind not in INPUT_FORMATS:
        raise Failure(f"{source} must be a file that ends in one of .{', .'.join(INPUT_FORMATS)}.")
    format = variant or table_format(source.kind)
    if format.is_binary:
        if source.path and not source.path.stat().st_size:
            raise Failure(f"{source} is empty.")
        return format.read(source, reading)
    with source.decompressed() as stream:
        is_empty = not stream.read(1)
    return SpooledTable([], reading) if is_empty else format.read(source, reading)


def require_texts(source: Source, table: Table, reading: Reading) -> None:
    if not table.count:
        raise Failure(f"{source} {'has no rows' if table.columns else 'is empty'}.")
    if not table.texts:
        wanted = "recordings" if reading.recordings else f"text in its column {reading.wanted!r}"
        raise Failure(f"{source} has no {wanted}.")


def write_table(
    file: Path | None,
    kind: str,
    columns: Sequence[str],
    rows: Iterable[Values],
    *,
    variant: TableFormat | None = None,
    backup: bool = False,
) -> None:
    with writing(file, backup=backup) as whole, compressing(whole, file) as stream:
        (variant or table_format(kind)).write(stream, columns, rows)
