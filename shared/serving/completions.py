"""OpenAI's completions route."""

from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI, Response

from shared.completion import Completion, TextTokenizer, Token
from shared.options import one_or_more
from shared.serving.calls import Call, json_route
from shared.serving.choices import DETAILS, Choices, Json, RouteParameters, reply_head, wants_stream
from shared.serving.protocols import SupportsCompletion, SupportsTokenizer, describe_options
from shared.serving.schemas import TEXT
from shared.serving.tokenizing import add_tokenizer_routes

_RENAMED = {
    "max_tokens": "max_new_tokens",
    "n": "num_return_sequences",
    "echo": "return_full_text",
    "logprobs": "top_n_tokens",
}
_DEFAULTS = {"max_new_tokens": 16, "num_return_sequences": 1, "return_full_text": False, "top_k": 0}


def _wants_logprobs(data: Json) -> bool:
    """0 asks for the log-probabilities of the tokens themselves, with no others."""
    return data.get("logprobs") is not None and data["logprobs"] is not False


def _start(handler: SupportsCompletion, route: RouteParameters, data: Json) -> Completion:
    prompt, logprobs = data.get("prompt"), _wants_logprobs(data)
    several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
    prompts: Any = prompt if several else [prompt]
    parameters = route.read(data | {"prompt": None} | ({} if logprobs else {"logprobs": None}))
    if logprobs and "top_n_tokens" in parameters:
        parameters |= {"details": True, "decoder_input_details": data.get("echo") or False}
    with route.renaming_refusals(inputs="prompt", **dict.fromkeys(DETAILS, "echo")):
        return handler.complete(prompts, parameters)


def _top_logprobs(token: Token) -> dict[str, float] | None:
    """The likeliest tokens, and then the token itself if it is not among them."""
    if token.logprob is None:
        return None
    top: dict[str, float] = {}
    for one in token.top:
        key = token.name if one.id == token.id else one.name
        if one.id != token.id and (key in top or key == token.name):
            # A vocabulary can hold a text twice, such as "A" and the byte 0x41.
            key = "bytes:" + "".join(f"\\x{byte:02x}" for byte in one.name.encode())
            key = f"token_id:{one.id}" if key in top else key
        top[key] = one.logprob
    top.setdefault(token.name, token.logprob)
    return top


def _logprobs(found: Iterable[Token]) -> dict[str, Any]:
    tokens = list(found)
    return {
        "tokens": [token.name for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [_top_logprobs(token) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }


def add_completion_routes(app: FastAPI, handler: SupportsCompletion, model: str) -> None:
    route = RouteParameters(describe_options(handler), _RENAMED, _DEFAULTS)
    if isinstance(handler, SupportsTokenizer) and isinstance(handler.tokenizer, TextTokenizer):
        add_tokenizer_routes(app, handler.tokenizer)

    @json_route(app, "/v1/completions", {"prompt": one_or_more(TEXT)} | route.fields())
    def complete(call: Call, data: Json) -> Response:
        """Continue one prompt or several. The handler's own parameters are taken too."""

        def describe(index: int, text: str, tokens: Iterable[Token]) -> Json:
            return {"text": text, "logprobs": _logprobs(tokens) if _wants_logprobs(data) else None}

        stream, head = wants_stream(data), reply_head("cmpl", "text_completion", model)
        choices = Choices(_start(handler, route, data), describe)
        if stream:
            return choices.stream(call, head, data.get("stream_options"))
        return choices.reply(call, head)
