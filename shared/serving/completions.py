"""OpenAI's completions route."""

import secrets
import time
import uuid
from collections.abc import Iterator
from typing import IO, Any

from fastapi import FastAPI, Request, Response

from shared import values
from shared.completion import Completer, Completion
from shared.errors import RequestError
from shared.options import describe, one_or_more
from shared.serving.calls import Call
from shared.serving.schemas import ANY_MODEL, TEXT, request_body

_RENAMED = {"max_tokens": "max_new_tokens", "n": "num_return_sequences", "echo": "return_full_text"}
_OPENAI_NAMES = {ours: theirs for theirs, ours in _RENAMED.items()} | {"inputs": "prompt"}
_DEFAULTS = {"max_tokens": 16, "n": 1, "echo": False, "top_k": 0}
_UNSUPPORTED = ("logprobs", "logit_bias", "suffix")
_READ_HERE = ("prompt", "model", "user", "stream", "stream_options", "best_of", *_UNSUPPORTED)


def _start(handler: Completer, data: dict[str, Any]) -> Completion:
    given: dict[str, Any] = _DEFAULTS | {"seed": secrets.randbits(62)}
    given |= {name: value for name, value in data.items() if value is not None}
    for name in _UNSUPPORTED:
        if given.get(name):
            raise RequestError(f"{name} is not supported", parameter=name)
    if given.get("best_of", 1) not in (1, given["n"]):
        raise RequestError("best_of is not supported, unless it equals n", parameter="best_of")
    prompt = data.get("prompt")
    several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
    prompts: Any = prompt if several else [prompt]
    parameters = {_RENAMED.get(k, k): value for k, value in given.items() if k not in _READ_HERE}
    try:
        return handler.complete(prompts, parameters)
    except RequestError as error:
        if error.parameter not in _OPENAI_NAMES:
            raise
        name = _OPENAI_NAMES[error.parameter]
        message = str(error).replace(str(error.parameter), name, 1)
        raise type(error)(message, parameter=name) from None


class _Choices:
    """Numbers the pieces of every sequence as OpenAI does, and counts their tokens."""

    def __init__(self, completion: Completion) -> None:
        self._completion = completion
        self._tokens = [0] * (len(completion.prompt_tokens) * completion.sequences)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for piece in self._completion:
            index = piece.prompt_index * self._completion.sequences + piece.sequence_index
            self._tokens[index] = piece.generated_tokens
            ended = piece.finish_reason
            reason = ended and ("length" if ended == "length" else "stop")
            yield {"text": piece.text, "index": index, "logprobs": None, "finish_reason": reason}

    def whole(self) -> Iterator[dict[str, Any]]:
        """Wait for the end. A text is joined only at its turn, as each may echo a long prompt."""
        texts: list[list[str]] = [[] for _ in self._tokens]
        last: list[dict[str, Any]] = [{} for _ in self._tokens]
        for choice in self:
            texts[choice["index"]].append(choice["text"])
            last[choice["index"]] = choice
        return (one | {"text": "".join(parts)} for one, parts in zip(last, texts, strict=True))

    def usage(self) -> dict[str, int]:
        prompt, generated = sum(self._completion.prompt_tokens), sum(self._tokens)
        total = prompt + generated
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": total}


def _events(choices: _Choices, head: dict[str, Any], usage: bool) -> Iterator[dict[str, Any]]:
    for choice in choices:
        yield head | {"choices": [choice]}
    if usage:
        yield head | {"choices": [], "usage": choices.usage()}


def _schema(handler: Completer) -> dict[str, Any]:
    own = describe(getattr(handler, "read_options", None))
    properties = {_OPENAI_NAMES.get(name, name): schema for name, schema in own.items()}
    for name, default in _DEFAULTS.items():
        properties[name] = properties.get(name, {}) | {"default": default}
    properties.get("seed", {}).pop("default", None)  # on this route it is random
    route = {"prompt": one_or_more(TEXT), "model": ANY_MODEL}
    route["stream"] = {"type": "boolean", "default": False}
    return request_body("application/json", route | properties)


def add_completion_routes(app: FastAPI, handler: Completer, model: str) -> None:
    @app.post("/v1/completions", openapi_extra=_schema(handler))
    async def complete(request: Request) -> Response:
        """Continue one prompt or several. The handler's own parameters are taken too."""
        call = Call(request)

        def answer(body: IO[bytes]) -> Response:
            data = call.read_json(body)
            stream = values.to_flag("stream", data.get("stream") or False)
            choices = _Choices(_start(handler, data))
            head: dict[str, Any] = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}
            head |= {"created": int(time.time()), "model": model}
            if stream:
                options = data.get("stream_options")
                usage = isinstance(options, dict) and bool(options.get("include_usage"))
                return call.stream(_events(choices, head, usage))
            return call.json_reply(head | {"choices": choices.whole(), "usage": choices.usage()})

        return await call.run(answer)
