"""What the command line asks of a run."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from endpoint_handlers.console import Failure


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

    def refuse(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise Failure(f"--{name} {reason}")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def parse_parameters(pairs: Iterable[str]) -> dict[str, Any]:
    parameters = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name.strip() and equals):
            raise Failure(f"Write a parameter as NAME=VALUE, not {pair!r}.")
        parameters[name.strip()] = _json_or_text(value)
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
        allowed = ", ".join(formats)
        wanted = options.format and options.format.lower().removeprefix(".")
        if wanted and wanted not in formats:
            raise Failure(f"--format must be one of {allowed} for this model, not {wanted}.")
        if options.out in (None, "-"):
            if wanted == "xlsx":
                raise Failure("A workbook cannot go to standard output. Add --out.")
            return cls(None, False, wanted)
        path = Path(str(options.out)).expanduser()
        if path.is_dir() or str(options.out).endswith("/") or not (path.suffix or path.exists()):
            return cls(path, True, wanted)
        if path.exists() and not path.is_file():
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
        return self.path / ".resume" if self.is_folder else Path(f"{self.path}.resume")
