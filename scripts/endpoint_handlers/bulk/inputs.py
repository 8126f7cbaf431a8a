"""Which files a command was given: tables, or recordings."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from endpoint_handlers.bulk.recordings import is_recording
from endpoint_handlers.console import Failure, note
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.formats import INPUT_FORMATS, TABLE_FORMATS


def _tables_in(folder: Source) -> list[Source]:
    """Spark and others name their own files and folders with a _ first. A .txt may be a note."""
    files = [one for one in folder.files() if not (one.has_part("_") or str(one).endswith("~"))]
    if folder.format:
        tables = [one for one in files if one.ending == folder.format] or files
    else:
        tables = [one for one in files if one.kind in TABLE_FORMATS]
        tables = tables or [one for one in files if one.kind in INPUT_FORMATS]
    if skipped := Counter(one.ending or "no ending" for one in {*files} - {*tables}):
        kinds = ", ".join(f"{kind} ({count})" for kind, count in sorted(skipped.items()))
        note(f"Not taken for tables in {folder}, unless you name them: {kinds}")
    return tables


def find_tables(given: Sequence[Source], out: str | None) -> list[Source]:
    tables = []
    for source in given:
        if source.is_folder:
            tables += _tables_in(source)
            inside = out and source.path and Path(os.path.realpath(os.path.expanduser(out)))
            if inside and source.path and source.path.resolve() in inside.parents:
                raise Failure(f"--out lies in {source}, so a later run would take it for input.")
        elif Path(source.location).name != "_SUCCESS":  # Spark's marker, which a * matches
            tables.append(source)
    if not tables:
        raise Failure(f"There are no tables in {', '.join(map(str, given))}.")
    return tables


def are_tables(given: Sequence[Source]) -> bool:
    """Whether a speech model was given tables that hold or name its recordings."""
    found = False
    for source in given:
        if source.is_folder:
            files = source.files()
            if any(map(is_recording, files)):
                return False
            found |= any(one.kind in TABLE_FORMATS for one in files)
        elif source.kind in INPUT_FORMATS:
            found = True
        elif Path(source.location).name != "_SUCCESS":
            return False
    return found
