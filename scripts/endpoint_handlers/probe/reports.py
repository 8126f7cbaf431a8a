"""A report as JSON, or as a page that needs no other file."""

import dataclasses
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from endpoint_handlers.console import Failure, note
from endpoint_handlers.file_names import kind_of
from endpoint_handlers.outputs import protect, write_text
from endpoint_handlers.probe.options import ReportOptions

_UNFINISHED = "This run has not finished, or has failed."


class Reports:
    """The files of --out. One that could not be written is refused before anything is sent."""

    def __init__(
        self, options: ReportOptions, model: str, inputs: list[Path], parameters: list[str] | None
    ) -> None:
        self._files = [file.expanduser() for file in options.out or ()]
        self._backs_up = not options.overwrite
        for file in self._files:
            if kind_of(file) not in ("json", "html"):
                raise Failure(f"--out must end in .json or .html, unlike {file}.")
        protect([file.expanduser() for file in inputs], self._files)
        self._run = {
            "model": model,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "files": [*map(str, inputs)],
            "parameters": parameters or [],
        }

    def begin(self) -> None:
        """Replace an earlier report now, or it would look current if this run fails."""
        for file in filter(Path.exists, self._files):
            report = {"passed": False, "error": _UNFINISHED}
            self._write(file, report, "page", self._backs_up, verdict=[_UNFINISHED], table=[[]])

    def write(self, report: dict[str, Any], page: str, **shown: Any) -> None:
        """`shown` is what the page needs beside the report."""
        for file in self._files:
            self._write(file, report, page, False, **shown)
            note(f"The report is in {file}")

    def _write(
        self, file: Path, report: dict[str, Any], page: str, backup: bool, **shown: Any
    ) -> None:
        report = self._run | report
        if kind_of(file) == "json":
            text = json.dumps(report, ensure_ascii=False, indent=1, default=dataclasses.asdict)
        else:
            templates = jinja2.Environment(
                loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
                autoescape=True,
                undefined=jinja2.StrictUndefined,
                trim_blocks=True,
                lstrip_blocks=True,
            )
            text = templates.get_template(f"{page}.html").render(report=report, **shown)
        write_text(file, f"{text}\n", backup=backup)
