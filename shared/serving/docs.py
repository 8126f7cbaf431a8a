"""What /docs needs to send a request as it is filled in: the key, and this model's examples."""

import base64
import io
import wave
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI

_AUDIO_BODY = "application/octet-stream"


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


def complete_docs(app: FastAPI, sample: Mapping[str, Any] | None) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        _add_examples(schema["paths"], app.title, sample)
        if app.state.settings.api_key:
            _add_key(schema)
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
