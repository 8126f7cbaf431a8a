"""/playground: one page, put together from the files here, that loads nothing from another host."""

import base64
import hashlib
import html
from importlib import resources
from string import Template

from fastapi import FastAPI
from starlette.responses import HTMLResponse


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def add_playground(app: FastAPI, model: str, kind: str, *, needs_key: bool) -> None:
    """`kind` is speech, classifier or completion."""
    style, script = _read("style.css"), _read("common.js") + _read(f"{kind}.js")
    page = Template(_read("page.html")).substitute(
        model=html.escape(model),
        kind=kind,
        needs_key=str(needs_key).lower(),
        style=style,
        script=script,
    )
    policy = (
        f"default-src 'self'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "media-src blob:; img-src data:"
    )

    @app.get("/playground", include_in_schema=False)
    async def playground() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})
