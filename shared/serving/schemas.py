"""Request bodies for /docs, around the parameters that `shared.options.describe` finds."""

from typing import Any

from shared.options import Schema

TEXT: Schema = {"type": "string"}
FILE: Schema = {"type": "string", "format": "binary"}
ANY_MODEL: Schema = TEXT | {"description": "Any value is accepted"}


def request_body(content_type: str, properties: dict[str, Schema]) -> dict[str, Any]:
    """The first property is the one that is required."""
    schema = {"type": "object", "required": list(properties)[:1], "properties": properties}
    return {"requestBody": {"required": True, "content": {content_type: {"schema": schema}}}}
