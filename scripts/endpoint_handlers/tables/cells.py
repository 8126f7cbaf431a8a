"""Values as the cells of an output."""

import datetime
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from endpoint_handlers.tables.table import Values

EXCEL_CELL = 32_767  # characters


def as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value)


to_json = json.JSONEncoder(ensure_ascii=False, default=as_text).encode


def to_grid(columns: Sequence[str], rows: Iterable[Values]) -> Iterator[Sequence[Any]]:
    """The header, and then each row's values in its order."""
    return itertools.chain([columns], (list(map(row.get, columns)) for row in rows))
