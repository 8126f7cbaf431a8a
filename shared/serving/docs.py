"""/docs: Swagger UI with no CDN, and the key and examples that let it send each request."""

import base64
import html
import io
import wave
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from fastapi import FastAPI, Response

from shared.serving.playground import file_response, page_response

_AUDIO_BODY = "application/octet-stream"
_PAGE_FILES = Path(__file__).parent / "playground" / "docs"
_SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")


def _short_silence() -> str:
    """A WAV file in base64, short enough to show as an example."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(32))
    return base64.b64encode(file.getvalue()).decode()


def _add_examples(paths: dict[str, Any], model: str, sample: Mapping[str, Any] | None) -> None:
    paths["/v1/models/{id}"]["get"]["parameters"][0]["example"] = model
    body = paths["/"]["post"]["requestBody"]
    as_json = body["content"]["application/json"]
    if _AUDIO_BODY in body["content"]:
        as_json["example"] = {"inputs": _short_silence()}
        # Swagger UI offers the first content type, so put the one with a file picker there.
        body["content"] = {_AUDIO_BODY: body["content"][_AUDIO_BODY], **body["content"]}
    elif sample and isinstance(sample["inputs"], str | list | dict):
        as_json["example"] = dict(sample)


def _add_key(schema: dict[str, Any]) -> None:
    """This gives the page its Authorize button."""
    bearer = {"type": "http", "scheme": "bearer", "description": "The server's API_KEY"}
    schema.setdefault("components", {})["securitySchemes"] = {"ApiKey": bearer}
    schema["security"] = [{"ApiKey": []}]
    schema["paths"]["/health"]["get"]["security"] = []


def _add_page(app: FastAPI) -> None:
    template = Template((_PAGE_FILES / "page.html").read_text(encoding="utf-8"))
    page = template.substitute(model=html.escape(app.title))
    files = {name: _PAGE_FILES / name for name in ("start.js", "style.css")}

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return page_response(page)

    # Under /playground, which needs no key.
    @app.get("/playground/docs/{name}", include_in_schema=False)
    def docs_file(name: str) -> Response:
        if name in _SWAGGER_FILES:
            return file_response(Path(str(resources.files("fastapi_offline")), "static", name))
        return file_response(files.get(name))


def add_docs(app: FastAPI, sample: Mapping[str, Any] | None) -> None:
    _add_page(app)
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        _add_examples(schema["paths"], app.title, sample)
        if app.state.settings.api_key:
            _add_key(schema)
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
