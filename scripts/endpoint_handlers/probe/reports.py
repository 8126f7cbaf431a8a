"""A report as JSON, or as a page that needs no other file."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jinja2

from endpoint_handlers.console import Failure, note
from endpoint_handlers.file_names import kind_of
from endpoint_handlers.outputs import protect, write_text
from endpoint_handlers.probe.options import ReportOptions


def check_reports(options: ReportOptions, inputs: list[Path]) -> None:
    """Refuse a report that could not be written, before anything is sent."""
    files = options.out or []
    for file in files:
        if kind_of(file) not in ("json", "html"):
            raise Failure(f"--out must end in .json or .html, unlike {file}.")
    protect(inputs, [file.expanduser() for file in files])


def write_reports(options: ReportOptions, report: dict[str, Any], page: str, **shown: Any) -> None:
    """`shown` is what the page needs beside the report."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for file in options.out or ():
        if kind_of(file) == "json":
            text = json.dumps(report, ensure_ascii=False, indent=1, default=dataclasses.asdict)
        else:
            text = templates.get_template(f"{page}.html").render(report=report, **shown)
        write_text(file.expanduser(), f"{text}\n", backup=not options.overwrite)
        note(f"The report is in {file}")
