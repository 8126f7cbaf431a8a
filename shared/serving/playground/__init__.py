"""/playground: a page to try the model, which loads nothing from another host.

page.html is the frame, and each kind of model fills it from an HTML file of its own. The scripts
in static/ are ES modules that the browser loads as they are. docs/ holds the page of /docs.
"""

import html
import json
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, HTMLResponse

from shared.serving.playground.controls import describe_controls

_HERE = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".md": "text/plain"}
_RESULT_MARK = "<!-- result -->"  # in a kind's file, between its inputs and its result
_POLICY = "default-src 'self'; media-src blob:; img-src data:"
_REVALIDATE = {"Cache-Control": "no-cache"}  # or a browser may mix the scripts of two versions


def page_response(page: str) -> Response:
    return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY} | _REVALIDATE)


def file_response(file: Path | None) -> Response:
    if file is None:
        raise HTTPException(404)
    return FileResponse(file, headers=_REVALIDATE, media_type=_MEDIA_TYPES.get(file.suffix))


def _page(model: str, kind: str, config: Mapping[str, Any]) -> str:
    inputs, result = (_HERE / f"{kind}.html").read_text(encoding="utf-8").split(_RESULT_MARK)
    return Template((_HERE / "page.html").read_text(encoding="utf-8")).substitute(
        model=html.escape(model),
        kind=kind,
        config=html.escape(json.dumps(config)),
        inputs=inputs,
        result=result,
    )


def add_playground(app: FastAPI, handler: Any, kind: str, sample: Mapping[str, Any] | None) -> None:
    """`kind` is speech, classifier, completion or chat. The model's routes must be there."""
    files = {file.name: file for file in (_HERE / "static").iterdir()}
    config = describe_controls(app, handler, kind)
    config |= {"model": app.title, "kind": kind, "needsKey": bool(app.state.settings.api_key)}

    if isinstance(audio := (sample or {}).get("inputs"), Path) and audio.is_file():
        if (credit := audio.with_name("README.md")).is_file():
            files["sample.md"] = credit
        config["sample"] = {"name": audio.name, "hasCredit": credit.is_file()}

        # Outside /playground, so that it needs the key: it may be the owner's own recording.
        @app.get("/sample", include_in_schema=False)
        async def sample_audio() -> Response:
            return FileResponse(audio)

    page = _page(app.title, kind, config)

    @app.get("/playground", include_in_schema=False)
    async def playground() -> Response:
        return page_response(page)

    @app.get("/playground/{name}", include_in_schema=False)
    async def static_file(name: str) -> Response:
        return file_response(files.get(name))
