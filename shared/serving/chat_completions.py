"""OpenAI's chat completions route."""

import re
from collections.abc import Iterator
from dataclasses import replace

from fastapi import FastAPI, Response

from shared import values
from shared.chat import ROLES, read_messages, refuse_unsupported
from shared.completion import Candidate, Completion, Token
from shared.errors import RequestError
from shared.options import Schema
from shared.serving.calls import Call, json_route
from shared.serving.choices import Choices, Json, RouteParameters, reply_head, wants_stream
from shared.serving.protocols import SupportsChat, describe_options
from shared.serving.schemas import TEXT

_RENAMED = {"n": "num_return_sequences", "top_logprobs": "top_n_tokens"}
_LIMIT, _OLD_LIMIT = "max_completion_tokens", "max_tokens"
_NOT_FIELDS = ("return_full_text", "max_length")  # a reply never repeats the conversation
_MESSAGES: Schema = {
    "type": "array",
    "minItems": 1,
    "items": {
        "type": "object",
        "required": ["role", "content"],
        "properties": {"role": TEXT | {"enum": list(ROLES)}, "content": TEXT},
    },
    "examples": [[{"role": "user", "content": "What is the capital of France?"}]],
}
# These are read or refused here, or only matter to OpenAI's own service.
_NOT_PASSED_ON = (
    *("messages", "logprobs", "echo", _LIMIT, _OLD_LIMIT, *_NOT_FIELDS),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "modalities"),
    *("metadata", "store", "service_tier"),
)
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


def _start(handler: SupportsChat, route: RouteParameters, data: Json, logprobs: bool) -> Completion:
    refuse_unsupported(data)
    messages = read_messages(data.get("messages"))
    if data.get("top_logprobs") and not logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", parameter="top_logprobs")
    if logprobs and "top_n_tokens" not in route.schemas:
        raise RequestError("logprobs is not supported", parameter="logprobs")
    limit = _OLD_LIMIT if data.get(_LIMIT) is None else _LIMIT
    route = replace(route, renamed=_RENAMED | {limit: "max_new_tokens"})
    given = {name: value for name, value in data.items() if name not in _NOT_PASSED_ON}
    parameters = route.read(given | {limit: data.get(limit)})
    with route.renaming_refusals(inputs="messages"):
        return handler.chat(messages, parameters | ({"details": True} if logprobs else {}))


def _logprob(token: Token | Candidate) -> Json:
    """`bytes` lets a client join the tokens that each hold part of a character."""
    content = token.name.encode()
    if content.startswith(b"bytes:") and _ESCAPED_BYTE.search(content):
        escaped = content.removeprefix(b"bytes:")
        content = _ESCAPED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), escaped)
    return {"token": token.name, "logprob": token.logprob, "bytes": list(content)}


class _Describer:
    def __init__(self, *, stream: bool, logprobs: bool) -> None:
        self._member, self._logprobs = "delta" if stream else "message", logprobs
        self._begun: set[int] = set()

    def __call__(self, index: int, text: str, tokens: Iterator[Token]) -> Json:
        # Clients join the deltas' strings, so only a choice's first one has the role.
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        scores = [_logprob(one) | {"top_logprobs": [*map(_logprob, one.top)]} for one in tokens]
        logprobs = {"content": scores} if self._logprobs else None
        return {self._member: role | {"content": text}, "logprobs": logprobs}


def add_chat_route(app: FastAPI, handler: SupportsChat, model: str) -> None:
    renamed = _RENAMED | {_LIMIT: "max_new_tokens"}
    route = RouteParameters(describe_options(handler), renamed, handler.chat_defaults or {})
    fields = {"messages": _MESSAGES} | route.fields()
    fields = {name: schema for name, schema in fields.items() if name not in _NOT_FIELDS}
    if "top_logprobs" in fields:
        fields["logprobs"] = {"type": "boolean", "default": False}

    @json_route(app, "/v1/chat/completions", fields, documented=handler.chat_defaults is not None)
    def chat(call: Call, data: Json) -> Response:
        """The assistant's next message. The handler's own parameters are taken too."""
        stream = wants_stream(data)
        logprobs = values.to_flag("logprobs", data.get("logprobs") or False)
        completion = _start(handler, route, data, logprobs)
        choices = Choices(completion, _Describer(stream=stream, logprobs=logprobs))
        if stream:
            head = reply_head("chatcmpl", "chat.completion.chunk", model)
            return choices.stream(call, head, data.get("stream_options"))
        return choices.reply(call, reply_head("chatcmpl", "chat.completion", model))
