"""Request bodies for /docs, around the parameters that `shared.options.describe` finds."""

from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute

from shared.options import Schema

TEXT: Schema = {"type": "string"}
FILE: Schema = {"type": "string", "format": "binary"}
ANY_MODEL: Schema = TEXT | {"description": "Any value is accepted"}

# Letters and spaces only, and low ids, so that a character-level model can read them too.
_EXAMPLES = {"string": "one two three", "array": [1, 2, 3]}


def _example(schema: Schema) -> Any:
    if "examples" in schema:
        return schema["examples"][0]
    return _EXAMPLES[schema.get("anyOf", [schema])[0]["type"]]


def _blank(schema: Schema) -> Schema:
    """Swagger UI invents a value, such as "string", for a field with no default or example."""
    if "default" in schema or schema == FILE:
        return schema
    return schema | {"example": [] if schema.get("type") == "array" else ""}


def request_body(content_type: str, properties: dict[str, Schema]) -> dict[str, Any]:
    """The first property is the one that is required. /docs fills in no other."""
    first = next(iter(properties))
    content: dict[str, Any] = {}
    if content_type == "application/json":
        content["example"] = {first: _example(properties[first])}
    else:
        properties = {name: _blank(schema) for name, schema in properties.items()}
    content["schema"] = {"type": "object", "required": [first], "properties": properties}
    return {"requestBody": {"required": True, "content": {content_type: content}}}


def body_fields(app: FastAPI, path: str) -> dict[str, Schema]:
    """The properties that `request_body` was given for a route. A form's lists lose their []."""
    routes = (route for route in app.routes if isinstance(route, APIRoute) and route.path == path)
    body = next(route.openapi_extra for route in routes if route.openapi_extra)["requestBody"]
    properties = next(iter(body["content"].values()))["schema"]["properties"]
    return {name.removesuffix("[]"): schema for name, schema in properties.items()}
