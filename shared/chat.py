"""A conversation in OpenAI's shape, checked and reduced to text."""

from collections.abc import Mapping
from typing import Any, TypedDict

from shared import values
from shared.errors import RequestError

ROLES = ("system", "developer", "user", "assistant")

_TOOLS = "This endpoint calls no tools"
_ONLY_TEXT = "This endpoint reads and writes only text"
# Ignoring one of these would give a wrong answer. Each has its reason, and its harmless values.
_UNSUPPORTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "tools": (_TOOLS, ()),
    "functions": (_TOOLS, ()),
    "tool_choice": (_TOOLS, ("none", "auto")),
    "function_call": (_TOOLS, ("none", "auto")),
    "web_search_options": (_TOOLS, ()),
    "response_format": ("Ask for the format in a message", ({"type": "text"},)),
    "modalities": (_ONLY_TEXT, (["text"],)),
    "audio": (_ONLY_TEXT, ()),
    "chat_template": ("The weights' own template is always used", ()),
    "continue_final_message": ("Continue a text with /v1/completions", ()),
}


class Message(TypedDict):
    role: str  # system, user or assistant
    content: str


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name, (reason, harmless) in _UNSUPPORTED.items():
        if fields.get(name) and fields[name] not in harmless:
            raise RequestError(f"{name} is not supported. {reason}", parameter=name)


def read_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise values.refusal("messages", "a list of objects with a role and content", messages)
    return [_message(f"messages[{n}]", message) for n, message in enumerate(messages)]


def _message(name: str, message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise values.refusal(name, "an object with a role and content", message)
    role, has_calls = message.get("role"), message.get("tool_calls") or message.get("function_call")
    if has_calls or role in ("tool", "function"):
        raise RequestError(f"{name} is a tool's call or result. {_TOOLS}", parameter=name)
    role = values.to_choice(f"{name}.role", role, ROLES)
    text = _text(f"{name}.content", message.get("content"))
    # OpenAI has renamed the system's role, and templates know only the old name.
    return {"role": "system" if role == "developer" else role, "content": values.well_formed(text)}


def _text(name: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple) or not all(isinstance(p, Mapping) for p in content):
        raise values.refusal(name, "a string, or a list of text parts", content)
    for part in content:
        if (kind := part.get("type")) != "text":
            message = f"{name} has a part of type {kind!s:.40}. {_ONLY_TEXT}"
            raise RequestError(message, parameter=name)
        if not isinstance(part.get("text"), str):
            raise values.refusal(name, "made of parts whose text is a string", part.get("text"))
    return "\n".join(part["text"] for part in content)  # as vLLM joins them
