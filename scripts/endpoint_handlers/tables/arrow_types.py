"""Arrow types for columns of Python values, which a file must know before its first row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from endpoint_handlers.console import Failure
from endpoint_handlers.outputs import to_utf8
from endpoint_handlers.tables.cells import as_text, to_json
from endpoint_handlers.tables.table import Values

_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_ROWS_AT_ONCE = 4096


def _storable(kind: pa.DataType) -> pa.DataType:
    """What has only been missing so far is taken for text."""
    if pa.types.is_list(kind):
        return pa.list_(_storable(kind.value_type))
    if not pa.types.is_struct(kind):
        return pa.string() if pa.types.is_null(kind) else kind
    if not kind.num_fields:
        raise TypeError("Parquet cannot hold an object with no keys")
    return pa.struct([field.with_type(_storable(field.type)) for field in kind])


def _text(value: Any) -> str | None:
    if value is None:
        return None
    return to_utf8(to_json(value) if isinstance(value, dict | list) else as_text(value)).decode()


class ColumnTypes:
    """The type of each column that holds all the rows added. Values of mixed types become text."""

    def __init__(self) -> None:
        self._types: dict[str, pa.DataType | None] = {}  # None is mixed
        self._waiting: list[Values] = []

    def add(self, rows: Iterable[Values]) -> None:
        self._waiting += rows
        if len(self._waiting) >= _ROWS_AT_ONCE:
            self._learn()

    def _learn(self) -> None:
        rows, self._waiting = self._waiting, []
        for name in set().union(*rows):
            if (known := self._types.get(name, pa.null())) is None:
                continue
            try:
                found = pa.array([row.get(name) for row in rows]).type
                both = [pa.schema([(name, kind)]) for kind in (known, found)]
                self._types[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except _MISFITS:
                self._types[name] = None

    def renamed(self, names: Mapping[str, str]) -> "ColumnTypes":
        self._learn()
        other = ColumnTypes()
        other._types = {names[name]: kind for name, kind in self._types.items() if name in names}
        return other

    def _type(self, name: str) -> pa.DataType:
        try:
            kind = self._types.get(name)
            return pa.string() if kind is None else _storable(kind)
        except TypeError:
            return pa.string()

    def table(self, rows: Sequence[Values], names: Mapping[str, str]) -> pa.Table:
        """`names` gives the column for each of the rows' keys that is wanted."""
        self._learn()
        return pa.table(
            {
                column: _array(column, [row.get(name) for row in rows], self._type(name))
                for name, column in names.items()
            }
        )


def _array(name: str, values: list[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except _MISFITS as error:
        if kind != pa.string():
            raise Failure(f"The column {name!r} has no one type: {error}.") from error
        return pa.array(list(map(_text, values)), kind)
