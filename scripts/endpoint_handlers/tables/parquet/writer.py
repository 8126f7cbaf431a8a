"""Write Parquet: rows of Python values, or a Parquet file's own batches with new columns."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from endpoint_handlers.sources import Source
from endpoint_handlers.tables.arrow_types import ColumnTypes
from endpoint_handlers.tables.parquet.reader import ParquetTable
from endpoint_handlers.tables.table import Reading, SpooledTable, Table, Values

_GROUP_ROWS = 32_768
_GROUP_BYTES = 32 * 2**20
_ROWS_AT_ONCE = 1024
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_TYPES = {"string": "string", "double": "double", "int64": "long", "bool": "boolean"}


def _write(stream: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table], **options: Any) -> None:
    """Small tables are gathered into row groups."""
    with pq.ParquetWriter(stream, schema, compression="zstd", **options) as writer:
        group, rows, size = [], 0, 0
        for table in tables:
            group.append(table)
            rows, size = rows + len(table), size + table.nbytes
            if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, rows, size = [], 0, 0
        if group:
            writer.write_table(pa.concat_tables(group))


class Parquet:
    is_binary = True

    def __init__(self, types: ColumnTypes | None = None) -> None:
        """`types` may know those of columns that are empty in this file."""
        self._types = types or ColumnTypes()

    def read(self, source: Source, reading: Reading) -> Table:
        return ParquetTable(source, reading)

    def write(self, stream: BinaryIO, columns: Sequence[str], rows: Iterable[Values]) -> None:
        spooled = SpooledTable(((0, row, None, None) for row in rows), Reading())
        for _, row, _, _ in spooled:
            self._types.add([row])
        names, again = {name: name for name in columns}, (row for _, row, _, _ in spooled)
        chunks = iter(lambda: list(itertools.islice(again, _ROWS_AT_ONCE)), [])
        tables = (self._types.table(chunk, names) for chunk in chunks)
        _write(stream, self._types.table([], names).schema, tables)


def _spark_type(kind: pa.DataType) -> Any:
    if pa.types.is_list(kind):
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": True}
    if not pa.types.is_struct(kind):
        return _SPARK_TYPES[str(kind)]
    common = {"nullable": True, "metadata": {}}
    fields = [{"name": one.name, "type": _spark_type(one.type), **common} for one in kind]
    return {"type": "struct", "fields": fields}


def _extended(schema: pa.Schema, own: Sequence[str], added: pa.Schema) -> pa.Schema:
    """Spark sees only the columns that its own metadata lists, so the new ones go there too."""
    metadata = dict(schema.metadata or {})
    if _SPARK_SCHEMA in metadata:
        known = {one["name"]: one for one in json.loads(metadata[_SPARK_SCHEMA])["fields"]}
        spark = _spark_type(pa.struct(added))
        spark["fields"][:0] = [known.get(name) for name in own]
        metadata[_SPARK_SCHEMA] = json.dumps(spark).encode()
        if None in spark["fields"]:  # another program changed the columns, and kept the metadata
            del metadata[_SPARK_SCHEMA]
    return pa.schema([*map(schema.field, own), *added], metadata or None)


def _repeated(column: pa.Array, places: np.ndarray) -> pa.Array:
    try:
        return column.take(places)
    except pa.ArrowNotImplementedError:  # for string views
        return pa.concat_arrays([column.slice(place, 1) for place in places])


def write_extended(
    stream: BinaryIO,
    tables: Sequence[ParquetTable],
    own: Sequence[str],
    additions: Iterator[list[Values]],
    names: Mapping[str, str],
    types: ColumnTypes,
) -> None:
    """Write the columns `own` as they are, and those in `names` from `additions`.

    `additions` has a list for each row of the tables, and the row is repeated for each in it.
    """
    schema = _extended(tables[0].schema, own, types.table([], names).schema)

    def extend(batch: pa.RecordBatch) -> Iterator[pa.Table]:
        lists = list(itertools.islice(additions, len(batch)))
        added = types.table(list(itertools.chain.from_iterable(lists)), names)
        if len(added) == len(batch):
            yield pa.table([*batch.columns, *added.columns], schema=schema)
            return
        # A few at a time, since a long text is repeated for each of its many sentences.
        places = np.repeat(np.arange(len(batch)), list(map(len, lists)))
        step = max(1, min(_ROWS_AT_ONCE, _GROUP_BYTES * len(batch) // max(1, batch.nbytes)))
        for at in range(0, len(places), step):
            repeated = [_repeated(column, places[at : at + step]) for column in batch.columns]
            yield pa.table([*repeated, *added.slice(at, step).columns], schema=schema)

    batches = (batch for table in tables for batch in table.batches(own))
    slices = (
        batch.slice(start, _ROWS_AT_ONCE)
        for batch in batches
        for start in range(0, len(batch), _ROWS_AT_ONCE)
    )
    # Spark cannot read its times back as the nanoseconds that pyarrow would write.
    int96 = any(table.has_int96 for table in tables)
    extended = itertools.chain.from_iterable(map(extend, slices))
    _write(stream, schema, extended, use_deprecated_int96_timestamps=int96)
