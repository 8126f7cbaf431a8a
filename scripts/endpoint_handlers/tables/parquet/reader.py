"""A Parquet file as a table. It stays where it is, and is read again for each pass."""

import base64
import contextlib
import datetime
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from endpoint_handlers.console import Failure
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.header import matching
from endpoint_handlers.tables.table import MissingColumn, Reading, Row, Table, listed

_BATCH_ROWS = 32_768
_BATCH_BYTES = 16 * 2**20
_READ_BYTES = 2**20  # without a buffer, pyarrow reads a row group's whole column at once
_REQUEST_BYTES = 8 * 2**20
_TEXTS = (pa.string(), pa.large_string(), pa.string_view(), pa.null())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class _Undecodable(str):
    """A cell that is not UTF-8, with its bad bytes replaced."""


def is_text(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in _TEXTS


def is_recording(kind: pa.DataType) -> bool:
    """A path, a file's bytes, or an audio value of `datasets`."""
    if pa.types.is_struct(kind):
        return bool({"bytes", "path", "array"} & {field.name for field in kind})
    return is_text(kind) or kind in _BYTES


def _python_value(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py()
    except UnicodeDecodeError as error:
        return _Undecodable(error.object.decode(errors="replace"))
    except (ValueError, OverflowError):  # nanoseconds, or a year that Python cannot hold
        return scalar.cast(pa.string()).as_py()


def python_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        return list(map(_python_value, column))


def _plain(value: Any) -> Any:
    """A value that JSON, CSV and a workbook can all hold."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, dict):
        return {name: _plain(one) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    is_local_time = isinstance(value, datetime.date) and not getattr(value, "tzinfo", None)
    return value if is_local_time else str(value)


class ParquetTable(Table):
    unit = "row"

    def __init__(self, source: Source, reading: Reading) -> None:
        """Only its footer is read here."""
        self.source, self._reading, self._stamp = source, reading, source.stamp()
        with self._open() as file:
            self.schema, self.count = file.schema_arrow, file.metadata.num_rows
            self.has_int96 = any(column.physical_type == "INT96" for column in file.schema)
        self.columns = self.schema.names
        if len(set(self.columns)) < len(self.columns):
            raise Failure(f"{source} has columns of the same name: {listed(self.columns)}.")
        self._column = self._find(reading.wanted)
        if reading.pair_column:
            self._find(reading.pair_column)

    def _find(self, wanted: str) -> str:
        names = matching(self.columns, wanted)
        if not names:
            raise MissingColumn(
                f"{self.source} has no column {wanted!r}. Its columns are "
                f"{listed(self.columns)}. Name one with --column."
            )
        if len(names) > 1:
            raise Failure(f"{self.source} has {len(names)} columns named {wanted!r}.")
        kind, recordings = self.schema.field(names[0]).type, self._reading.recordings
        if not (is_recording(kind) if recordings else is_text(kind)):
            raise Failure(
                f"The column {names[0]!r} of {self.source} holds {kind}, and not "
                f"{'recordings' if recordings else 'text'}. Name another with --column."
            )
        return str(names[0])

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        # Reading ahead would be wasted, since pyarrow goes back and forth between the columns.
        with self.source.open(cache_type="none") as stream:
            footer = pq.read_metadata(stream)
            # Spark's INT96 times are microseconds. As nanoseconds, the year 9999 would overflow.
            by_arrow = (footer.created_by or "").startswith("parquet-cpp")
            is_fine = by_arrow and b"org.apache.spark.version" not in (footer.metadata or {})
            yield pq.ParquetFile(
                stream,
                metadata=footer,
                buffer_size=_READ_BYTES if self.source.path else _REQUEST_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit="ns" if is_fine else "us",
                page_checksum_verification=True,
            )

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        if self.source.stamp() != self._stamp:
            raise Failure(f"{self.source} changed while the run was reading it.")
        with self._open() as file:
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                fitting = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                size = max(1, min(_BATCH_ROWS, fitting))
                for batch in file.iter_batches(size, [number], columns, use_threads=False):
                    yield batch.select(columns)

    @functools.cached_property
    def texts(self) -> int:  # type: ignore[override]
        """Counting them reads every column, so that damage anywhere stops a run at its start."""
        cells = (python_values(batch[self._column]) for batch in self.batches(self.columns))
        return sum(map(self._reading.is_text, itertools.chain.from_iterable(cells)))

    def rows(self, columns: Collection[str] | None = None) -> Iterator[Row]:
        names = [name for name in self.columns if columns is None or name in columns]
        numbers = itertools.count(1)
        for batch in self.batches(list(dict.fromkeys([self._column, *names]))):
            cells = python_values(batch[self._column])
            others = [map(_plain, python_values(batch[name])) for name in names]
            for cell, *values in zip(cells, *others, strict=True):
                problem = "It is not UTF-8" if type(cell) is _Undecodable else None
                own = dict(zip(names, values, strict=True)) if names else {}
                yield next(numbers), own, cell, problem


def schema_differences(tables: Sequence[Table], columns: Collection[str]) -> list[str]:
    """A line for each Parquet file that differs from the first in one of these columns."""

    def describe(table: ParquetTable, name: str) -> str:
        if name not in table.columns:
            return "missing"
        field = table.schema.field(name)
        return f"{field.type}{'' if field.nullable else ' not null'}"

    lines = []
    shards = [table for table in tables if isinstance(table, ParquetTable)]
    for table in shards[1:]:
        for name in columns:
            if (own := describe(table, name)) != (usual := describe(shards[0], name)):
                lines.append(
                    f"{table.source}: {name!r} is {own}, and in {shards[0].source} {usual}"
                )
                break
    return lines
