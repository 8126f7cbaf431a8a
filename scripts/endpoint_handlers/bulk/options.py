"""What the command line asks of a run."""

import json
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from endpoint_handlers.console import Failure, warn
from endpoint_handlers.outputs import with_ending

_OFF = ("none", "false", "0", "no", "off", "", "[]")


@dataclass(frozen=True)
class BulkOptions:
    out: str | None = None
    format: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    weights: str | None = None
    url: str | None = None
    token: str | None = field(default=None, repr=False)
    concurrency: int = 4
    wait: int = 900
    column: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    references: Path | None = None
    restart: bool = False
    each: str | None = None
    pair_column: str | None = None
    truth: str | None = None
    header: int | None = None
    quotes: bool | None = None
    excel: bool = False
    decimal_comma: bool | None = None
    overwrite: bool = False

    def is_on(self, parameter: str) -> bool:
        """Whether a parameter is given, and is not a way of writing false."""
        return str(self.parameters.get(parameter)).strip().lower() not in _OFF

    def with_default(self, parameter: str) -> "BulkOptions":
        """Turn on a parameter that the output needs."""
        if self.is_on(parameter):
            return self
        if self.parameters.get(parameter) is not None:
            raise Failure(f"This output needs {parameter}. Leave -p {parameter} out.")
        return replace(self, parameters=self.parameters | {parameter: True})

    def refuse(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise Failure(f"--{name.replace('_', '-')} {reason}")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def parse_parameters(pairs: Iterable[str]) -> dict[str, Any]:
    """A value is JSON, or else text. Each `name[]=text` adds to a list, as in a form."""
    parameters: dict[str, Any] = {}
    for pair in pairs:
        typed, equals, value = pair.partition("=")
        name = typed.strip().removesuffix("[]")
        if not (name and equals):
            raise Failure(f"Write a parameter as NAME=VALUE, not {pair!r}.")
        if typed.strip().endswith("[]"):
            earlier = parameters.get(name, [])
            parameters[name] = [*(earlier if isinstance(earlier, list) else [earlier]), value]
            continue
        if name in parameters:
            warn(f"Only the last -p {name} counts. For a list, repeat -p '{name}[]=VALUE'.")
        parameters[name] = _json_or_text(value)
    return parameters


def kind_of(file: Path) -> str:
    return file.suffix.lower().removeprefix(".")


@dataclass(frozen=True)
class Destination:
    """One file, a folder with a file for each input, or standard output (no path)."""

    path: Path | None
    is_folder: bool
    format: str | None

    @classmethod
    def choose(cls, options: BulkOptions, formats: Collection[str]) -> "Destination":
        where = cls._named(options, formats)
        if not options.excel:
            options.refuse("needs --excel.", "decimal_comma")
            return where
        if where.format not in (None, "csv"):
            raise Failure(f"--excel is for CSV, and the output is {where.format}.")
        return cls(where.path, where.is_folder, "csv")

    @classmethod
    def _named(cls, options: BulkOptions, formats: Collection[str]) -> "Destination":
        allowed = ", ".join(formats)
        wanted = options.format and options.format.lower().removeprefix(".")
        if wanted and wanted not in formats:
            raise Failure(f"--format must be one of {allowed} for this model, not {wanted}.")
        if options.out in (None, "-"):
            if wanted == "xlsx":
                raise Failure("A workbook cannot go to standard output. Add --out.")
            return cls(None, False, wanted)
        path = Path(str(options.out)).expanduser()
        exists = os.path.exists(path)  # unlike Path's, it does not raise on a bad path
        if os.path.isdir(path) or str(options.out).endswith("/") or not (path.suffix or exists):
            return cls(path, True, wanted)
        if exists and not path.is_file():
            raise Failure(f"{path} is not a file or a folder. Leave --out out to use a pipe.")
        kind = kind_of(path)
        if kind not in formats and not wanted:
            raise Failure(f"--out must end in one of {allowed}, or in / for a folder.")
        if kind in formats and wanted not in (None, kind):
            raise Failure(f"--format is {wanted}, but --out ends in .{kind}.")
        return cls(path, False, wanted or kind)

    @property
    def journal(self) -> Path | None:
        if self.path is None:
            return None
        return self.path / ".resume" if self.is_folder else with_ending(self.path, ".resume")
