"""The options of `run`, and where they send its results."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from endpoint_handlers import arguments
from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.console import Failure
from endpoint_handlers.file_names import CODECS, kind_of, with_ending, without_compression
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.formats import (
    INPUT_FORMATS,
    TABLE_FORMATS,
    is_compressible,
    table_format,
)
from endpoint_handlers.tables.table import TableOptions

_TABLES = f"{', '.join(TABLE_FORMATS[:-1])} or {TABLE_FORMATS[-1]}"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    out: Annotated[
        str | None, Option(metavar="PATH", help="A file or a folder. Default: standard output.")
    ] = None
    format: Annotated[
        str | None, Option(help=f"{_TABLES}. For speech, also txt, json, srt or vtt.")
    ] = None
    each: Annotated[
        Literal["sentence", "segment"] | None,
        Option(case_sensitive=False, help="A row for each sentence, or each timed segment."),
    ] = None
    keep: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Repeatable. Only these source columns go into the output."),
    ] = None
    excel: Annotated[bool, Option("--excel", help="CSV that opens by a double click.")] = False
    decimal_comma: Annotated[
        bool | None,
        Option(
            "--decimal-comma/--decimal-point",
            help="For --excel: 0,5 and semicolons. Default: if the input has semicolons.",
        ),
    ] = None
    parameter: arguments.Parameter = None
    weights: arguments.WeightsSource = None
    tokenizer: arguments.Tokenizer = None
    url: Annotated[str | None, Option(help="An endpoint, in place of this machine.")] = None
    token: arguments.EndpointToken = field(default=None, repr=False)
    concurrency: Annotated[int, Option(min=1, max=256, help="Requests in flight to --url.")] = 4
    wait: arguments.Wait = arguments.WAIT_SECONDS
    cache: Annotated[Path | None, Option(metavar="FILE", help="Results that later runs reuse.")] = (
        None
    )
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on Ray: auto, an address, or local.")
    ] = None
    workers: Annotated[
        int | None, Option(min=1, help="For --ray. Default: as many as the cluster has room for.")
    ] = None
    input_format: Annotated[
        str | None, Option(help="In place of the files' endings. Default for -: txt.")
    ] = None
    table: TableOptions
    threshold: Annotated[
        float | None, Option(help="For sigmoid scores: the least for `labels`. Default: 0.5.")
    ] = None
    truth: Annotated[
        str | None, Option(metavar="NAME", help="The column of true labels, for accuracy and F1.")
    ] = None
    references: Annotated[
        Path | None, Option(help="True transcripts, for the word error rate: a table or a folder.")
    ] = None
    overwrite: arguments.Overwrite = False
    restart: Annotated[bool, Option("--restart", help="Discard an interrupted run.")] = False

    @property
    def checked_input_format(self) -> str | None:
        kind = self.input_format and self.input_format.lower().removeprefix(".")
        if kind and kind not in INPUT_FORMATS:
            raise Failure(f"--input-format must be one of {', '.join(INPUT_FORMATS)}, not {kind}.")
        return kind


@dataclass(frozen=True)
class Destination:
    """One file, a folder with a file for each input, or standard output (no path)."""

    path: Path | None
    is_folder: bool
    format: str | None

    @classmethod
    def choose(cls, options: RunOptions, formats: Collection[str]) -> "Destination":
        where = cls._named(options, formats)
        if not options.excel:
            refuse_options("needs --excel.", decimal_comma=options.decimal_comma)
            return where
        if where.format not in (None, "csv"):
            raise Failure(f"--excel is for CSV, and the output is {where.format}.")
        return cls(where.path, where.is_folder, "csv")

    @classmethod
    def _named(cls, options: RunOptions, formats: Collection[str]) -> "Destination":
        allowed = ", ".join(formats)
        wanted = options.format and options.format.lower().removeprefix(".")
        if wanted and wanted not in formats:
            raise Failure(f"--format must be one of {allowed} for this model, not {wanted}.")
        if options.out in (None, "-"):
            if wanted and wanted in TABLE_FORMATS and table_format(wanted).is_binary:
                raise Failure(f"--format {wanted} cannot go to standard output. Add --out.")
            return cls(None, False, wanted)
        if Source(str(options.out)).path is None:
            raise Failure("--out must be a path. Mount the store, or copy the results to it.")
        path = Path(str(options.out)).expanduser()
        exists = os.path.exists(path)  # unlike Path's, it does not raise on a bad path
        if os.path.isdir(path) or str(options.out).endswith("/") or not (path.suffix or exists):
            return cls(path, True, wanted)
        if exists and not path.is_file():
            raise Failure(f"{path} is not a file or a folder. Leave --out out to use a pipe.")
        kind = kind_of(Path(without_compression(path.name)))
        if kind not in formats and not wanted:
            raise Failure(f"--out must end in one of {allowed}, or in / for a folder.")
        if kind in formats and wanted not in (None, kind):
            raise Failure(f"--format is {wanted}, but --out ends in .{kind}.")
        if kind_of(path) in CODECS and not is_compressible(wanted or kind):
            raise Failure(f"Only a table in a text format can be written as {path.suffix}.")
        return cls(path, False, wanted or kind)

    @property
    def journal(self) -> Path | None:
        if self.path is None:
            return None
        return self.path / ".resume" if self.is_folder else with_ending(self.path, ".resume")
