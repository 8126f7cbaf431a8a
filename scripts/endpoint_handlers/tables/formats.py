"""The formats of tables, by their files' ending. A new one needs a class, and a line here."""

import pkgutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

from endpoint_handlers.console import Failure
from endpoint_handlers.file_names import kind_of
from endpoint_handlers.outputs import writing
from endpoint_handlers.tables.table import Reading, Table, Values

# Each is imported on first use, since its library may be slow to load.
INPUT_FORMATS = {
    "txt": "plain_text:PlainText",
    "csv": "delimited:Csv",
    "tsv": "delimited:Tsv",
    "jsonl": "json_lines:JsonLines",
    "xlsx": "xlsx.workbook:Workbook",
}
TABLE_FORMATS = tuple(kind for kind in INPUT_FORMATS if kind != "txt")  # those for results


class TableFormat(Protocol):
    is_binary: bool  # so it cannot go to standard output

    def read(self, path: Path, reading: Reading) -> Table: ...

    def write(self, stream: BinaryIO, columns: Sequence[str], rows: Iterable[Values]) -> None: ...


def table_format(kind: str) -> TableFormat:
    return pkgutil.resolve_name(f"{__package__}.{INPUT_FORMATS[kind]}")()


def read_table(path: Path, reading: Reading, *, variant: TableFormat | None = None) -> Table:
    """`variant` reads it in place of the format that its ending names."""
    if kind_of(path) not in INPUT_FORMATS or not path.is_file():
        raise Failure(f"{path} must be a file that ends in one of .{', .'.join(INPUT_FORMATS)}.")
    if not path.stat().st_size:
        raise Failure(f"{path} is empty.")
    table = (variant or table_format(kind_of(path))).read(path, reading)
    if not table.count:
        raise Failure(f"{path} has no rows.")
    if not table.texts:
        raise Failure(f"{path} has no text in its column {reading.wanted!r}.")
    return table


def write_table(
    file: Path | None,
    kind: str,
    columns: Sequence[str],
    rows: Iterable[Values],
    *,
    variant: TableFormat | None = None,
    backup: bool = False,
) -> None:
    with writing(file, backup=backup) as stream:
        (variant or table_format(kind)).write(stream, columns, rows)
