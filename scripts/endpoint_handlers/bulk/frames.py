"""The containers that a `Model` takes and gives: lists, mappings, pandas frames and Arrow."""

import copy
import math
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import pyarrow as pa

from endpoint_handlers.tables.parquet.reader import python_values


class TypedColumn(list[Any]):
    """A list that tells Arrow its type. An engine would guess one from the first batch, and so take
    `error` for a column that can only hold nulls."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        super().__init__(column.to_pylist())
        self._kind = column.type

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array:
        return pa.array(list(self), self._kind)


def _is_frame(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and isinstance(data, pandas.DataFrame))


def column_names(data: Any) -> list[Any] | None:
    """None for what has no columns."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return list(data.schema.names)
    return list(data) if isinstance(data, Mapping) or _is_frame(data) else None


def cells(values: Any) -> list[Any]:
    """A column's values, with None for each that is missing."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return python_values(values)
    is_table = hasattr(values, "columns") or hasattr(values, "column_names")
    if is_table or isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(
            "A Model takes a list, a pandas frame, an Arrow table or batch, or a mapping of "
            f"columns, and got {type(values).__name__}. With `datasets`, map with batched=True."
        )
    absent = getattr(sys.modules.get("pandas"), "NA", None)
    return [
        None if one is absent or (isinstance(one, float) and math.isnan(one)) else one
        for one in values
    ]


def column_cells(data: Any, name: Any) -> list[Any]:
    # A batch of `datasets` would decode a column of audio, which takes a library and is of no use.
    is_unread = isinstance(data, Mapping) and name in getattr(data, "keys_to_format", ())
    return cells(data.pa_table[name] if is_unread else data[name])


def extended(data: Any, added: pa.Table) -> Any:
    """A container of the same kind, with these columns too."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        for field, column in zip(added.schema, added.columns, strict=True):
            data = data.append_column(field, column.combine_chunks())
        return data
    if _is_frame(data):
        frame = added.to_pandas()
        return data.assign(**{name: frame[name].array for name in frame})
    result = copy.copy(data) if isinstance(data, MutableMapping) else dict(data)
    for name, column in zip(added.column_names, added.columns, strict=True):
        result[name] = TypedColumn(column)
    return result
