"""OpenAI's completions route."""

import itertools
import secrets
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import FastAPI, Response

from shared import values
from shared.completion import Completion, Piece, TextTokenizer, Token
from shared.errors import RequestError
from shared.options import Schema, one_or_more
from shared.serving.calls import Call, json_route
from shared.serving.protocols import SupportsCompletion, SupportsTokenizer, describe_options
from shared.serving.schemas import ANY_MODEL, TEXT
from shared.serving.tokenizing import add_tokenizer_routes

# OpenAI's name for each parameter that a handler knows by another.
_RENAMED = {
    "max_tokens": "max_new_tokens",
    "n": "num_return_sequences",
    "echo": "return_full_text",
    "logprobs": "top_n_tokens",
}
_OPENAI_NAMES = {ours: theirs for theirs, ours in _RENAMED.items()} | {"inputs": "prompt"}
_DEFAULTS = {"max_tokens": 16, "n": 1, "echo": False, "top_k": 0}
# Ignoring one of these would give a wrong answer, so a handler that does not read it refuses it.
_OPTIONAL = ("logprobs", "logit_bias", "suffix")
# The handler's parameters that this route sets itself, from `logprobs` and `echo`.
_DETAILS = ("details", "decoder_input_details")
_READ_HERE = ("prompt", "model", "user", "stream", "stream_options", "best_of", *_DETAILS)


def _wants_logprobs(data: dict[str, Any]) -> bool:
    """0 asks for the log-probabilities of the tokens themselves, with no others."""
    return data.get("logprobs") is not None and data["logprobs"] is not False


def _start(
    handler: SupportsCompletion, schemas: dict[str, Schema], data: dict[str, Any]
) -> Completion:
    given: dict[str, Any] = _DEFAULTS | {"seed": secrets.randbits(62)}
    given |= {name: value for name, value in data.items() if value is not None}
    if not _wants_logprobs(data):
        given.pop("logprobs", None)
    for name in _OPTIONAL:
        if _RENAMED.get(name, name) not in schemas and given.pop(name, None):
            raise RequestError(f"{name} is not supported", parameter=name)
    if given.get("best_of", 1) not in (1, given["n"]):
        raise RequestError("best_of is not supported, unless it equals n", parameter="best_of")
    prompt = data.get("prompt")
    several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
    prompts: Any = prompt if several else [prompt]
    parameters = {_RENAMED.get(k, k): value for k, value in given.items() if k not in _READ_HERE}
    if "logprobs" in given:
        parameters |= {"details": True, "decoder_input_details": given["echo"]}
    try:
        return handler.complete(prompts, parameters)
    except RequestError as error:
        if error.parameter not in (*_OPENAI_NAMES, *_DETAILS):
            raise
        name = _OPENAI_NAMES.get(str(error.parameter), "echo")
        message = str(error).replace(str(error.parameter), name, 1)
        raise type(error)(message, parameter=name) from None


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


class _Choices:
    """Numbers the pieces of every sequence as OpenAI does, and counts their tokens."""

    def __init__(self, completion: Completion, logprobs: bool) -> None:
        self._completion, self._logprobs = completion, logprobs
        self._tokens = [0] * (len(completion.prompt_tokens) * completion.sequences)

    def _numbered(self) -> Iterator[tuple[int, Piece]]:
        for piece in self._completion:
            index = piece.prompt_index * self._completion.sequences + piece.sequence_index
            self._tokens[index] = piece.generated_tokens
            yield index, piece

    def _choice(self, index: int, pieces: list[Piece]) -> dict[str, Any]:
        ended = pieces[-1].finish_reason if pieces else None
        tokens = itertools.chain.from_iterable(piece.tokens for piece in pieces)
        return {
            "text": "".join(piece.text for piece in pieces),
            "index": index,
            "logprobs": _logprobs(tokens) if self._logprobs else None,
            "finish_reason": ended and ("length" if ended == "length" else "stop"),
        }

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self._choice(index, [piece]) for index, piece in self._numbered())

    def whole(self) -> Iterator[dict[str, Any]]:
        """Wait for the end. Each choice is built as it is written, as it may echo a long prompt."""
        sequences: list[list[Piece]] = [[] for _ in self._tokens]
        for index, piece in self._numbered():
            sequences[index].append(piece)
        return itertools.starmap(self._choice, enumerate(sequences))

    def usage(self) -> dict[str, int]:
        prompt, generated = sum(self._completion.prompt_tokens), sum(self._tokens)
        total = prompt + generated
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": total}


def _events(choices: _Choices, head: dict[str, Any], usage: bool) -> Iterator[dict[str, Any]]:
    for choice in choices:
        yield head | {"choices": [choice]}
    if usage:
        yield head | {"choices": [], "usage": choices.usage()}


def _fields(schemas: dict[str, Schema]) -> dict[str, Schema]:
    own = {name: dict(schema) for name, schema in schemas.items() if name not in _DETAILS}
    properties = {_OPENAI_NAMES.get(name, name): schema for name, schema in own.items()}
    properties.get("logprobs", {}).pop("default", None)  # 0 would ask for log-probabilities
    for name, default in _DEFAULTS.items():
        properties[name] = properties.get(name, {}) | {"default": default}
    properties.get("seed", {}).pop("default", None)  # on this route it is random
    route = {"prompt": one_or_more(TEXT), "model": ANY_MODEL}
    route["stream"] = {"type": "boolean", "default": False}
    return route | properties


def add_completion_routes(app: FastAPI, handler: SupportsCompletion, model: str) -> None:
    schemas = describe_options(handler)
    if isinstance(handler, SupportsTokenizer) and isinstance(handler.tokenizer, TextTokenizer):
        add_tokenizer_routes(app, handler.tokenizer)

    @json_route(app, "/v1/completions", _fields(schemas))
    def complete(call: Call, data: dict[str, Any]) -> Response:
        """Continue one prompt or several. The handler's own parameters are taken too."""
        stream = values.to_flag("stream", data.get("stream") or False)
        choices = _Choices(_start(handler, schemas, data), _wants_logprobs(data))
        head: dict[str, Any] = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}
        head |= {"created": int(time.time()), "model": model}
        if stream:
            options = data.get("stream_options")
            usage = isinstance(options, dict) and bool(options.get("include_usage"))
            return call.stream(_events(choices, head, usage))
        return call.reply(head | {"choices": choices.whole(), "usage": choices.usage()})
