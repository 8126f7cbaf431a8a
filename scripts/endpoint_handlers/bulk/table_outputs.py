"""One output of a run over rows: its tables' own columns, and the results beside them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.options import Destination, RunOptions
from endpoint_handlers.console import Failure, indented, warn
from endpoint_handlers.file_names import output_names, without_compression
from endpoint_handlers.outputs import writing
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.delimited import ExcelCsv
from endpoint_handlers.tables.formats import TABLE_FORMATS, TableFormat, table_format, write_table
from endpoint_handlers.tables.header import folded, matching
from endpoint_handlers.tables.table import Table, Values, listed

if TYPE_CHECKING:
    from endpoint_handlers.tables.arrow_types import ColumnTypes

PARQUET = "parquet"
_FILES_SHOWN = 10

# For each row of the table of this name: its values, which include those asked for, and the rows
# of results that it gets.
Joined = Callable[[str, Sequence[str]], Iterator[tuple[Values, list[ItemResult]]]]


class TableOutput(NamedTuple):
    file: Path | None
    kind: str
    sources: dict[str, Source]  # by their names


def _usual_format(source: Source, destination: Destination) -> str:
    if source.kind not in TABLE_FORMATS:
        return "tsv"
    return "csv" if table_format(source.kind).is_binary and not destination.path else source.kind


def plan_outputs(sources: dict[str, Source], where: Destination) -> list[TableOutput]:
    kinds = [where.format or _usual_format(source, where) for source in sources.values()]
    if not (where.path and where.is_folder):
        return [TableOutput(where.path, kinds[0], sources)]
    endings = [  # a compressed shard gives a compressed one
        kind if table_format(kind).is_binary else kind + name[len(without_compression(name)) :]
        for name, kind in zip(sources, kinds, strict=True)
    ]
    outputs = zip(output_names(list(sources), endings), kinds, sources, strict=True)
    return [TableOutput(where.path / out, kind, {n: sources[n]}) for out, kind, n in outputs]


def kept_columns(tables: Sequence[Table], keep: Sequence[str] | None) -> list[str]:
    own = list(dict.fromkeys(name for table in tables for name in table.columns))
    if not keep:
        return own
    return list(dict.fromkeys(name for wanted in keep for name in matching(own, wanted)))


def check_columns(
    tables: dict[str, Table], keep: Sequence[str] | None, *, one_parquet: bool
) -> None:
    """Refuse a --keep that names nothing, and name the shards whose schemas differ."""
    for name, table in tables.items():
        for wanted in keep or ():
            if (
                table.count
                and folded(wanted) != "plain_text"
                and not matching(table.columns, wanted)
            ):
                raise Failure(
                    f"{name} has no column {wanted!r} for --keep. "
                    f"Its columns are {listed(table.columns)}."
                )
    typed = [table for table in tables.values() if table.schema is not None]
    if one_parquet and 0 < len(typed) < len(tables):
        raise Failure(
            "Parquet and other tables cannot share one Parquet file. Give --out a folder."
        )
    if len(typed) < 2:
        return
    from endpoint_handlers.tables.parquet.reader import schema_differences

    if not (lines := schema_differences(typed, kept_columns(typed, keep))):
        return
    message = f"Shards whose schemas differ: {len(lines):,}\n{indented(lines[:_FILES_SHOWN])}"
    if one_parquet:
        raise Failure(f"{message}\nGive --out a folder, or --keep the columns that they share.")
    warn(message)


def _excel(tables: Sequence[Table], options: RunOptions) -> ExcelCsv:
    """Whoever's Excel saved the input with semicolons also expects them."""
    semicolons, asked = any(table.separator == ";" for table in tables), options.decimal_comma
    return ExcelCsv(decimal_comma=semicolons if asked is None else asked)


def write_output(
    output: TableOutput,
    tables: list[Any],
    own: list[str],
    names: dict[str, str],
    joined: Joined,
    types: "ColumnTypes | None",
    options: RunOptions,
) -> None:
    """`names` gives the column for each key of the results, and `types` has seen them all."""
    backup = not options.overwrite
    variant: TableFormat | None = _excel(tables, options) if options.excel else None
    if output.kind == PARQUET:
        from endpoint_handlers.tables.parquet.writer import Parquet, write_extended

        assert types
        if tables[0].schema is not None:
            pairs = itertools.chain.from_iterable(joined(name, ()) for name in output.sources)
            with writing(output.file, backup=backup) as stream:
                write_extended(stream, tables, own, (parts for _, parts in pairs), names, types)
            return
        variant = Parquet(types.renamed(names))
    rows = (
        ({key: values[key] for key in own if key in values} if options.keep else values)
        | {column: part.get(key) for key, column in names.items()}
        for name in output.sources
        for values, parts in joined(name, own)
        for part in parts
    )
    columns = [*own, *names.values()]
    write_table(output.file, output.kind, columns, rows, variant=variant, backup=backup)
