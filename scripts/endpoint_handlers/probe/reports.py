"""A report as JSON, or as a page that needs no other file."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jinja2

from endpoint_handlers.bulk.notes import note
from endpoint_handlers.bulk.options import kind_of
from endpoint_handlers.console import Failure
from endpoint_handlers.outputs import protect
from endpoint_handlers.tables.cells import write_text


def check_reports(files: list[Path], inputs: list[Path]) -> None:
    """Before anything is sent."""
    for file in files:
        if kind_of(file) not in ("json", "html"):
            raise Failure(f"--out must end in .json or .html, unlike {file}.")
    protect(inputs, [file.expanduser() for file in files])


def write_reports(
    files: list[Path], report: dict[str, Any], page: str, *, backup: bool, **shown: Any
) -> None:
    """`shown` is what the page needs beside the report."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for file in files:
        if kind_of(file) == "json":
            text = json.dumps(report, ensure_ascii=False, indent=1, default=dataclasses.asdict)
        else:
            text = templates.get_template(f"{page}.html").render(report=report, **shown)
        write_text(file.expanduser(), f"{text}\n", backup=backup)
        note(f"The report is in {file}")
