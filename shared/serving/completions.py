"""OpenAI's completions route."""

import secrets
import time
import uuid
from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.responses import JSONResponse

from shared import values
from shared.completion import Completer, Completion, Piece
from shared.errors import RequestError
from shared.serving.calls import Call, parse_json
from shared.serving.schemas import completion_schema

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
    """Gathers the pieces of every sequence."""

    def __init__(self, completion: Completion) -> None:
        self._completion = completion
        count = len(completion.prompt_tokens) * completion.sequences
        self.all: list[dict[str, Any]] = [{"text": ""} for _ in range(count)]
        self._tokens = [0] * count

    def add(self, piece: Piece) -> dict[str, Any]:
        index = piece.prompt_index * self._completion.sequences + piece.sequence_index
        reason = piece.finish_reason and ("length" if piece.finish_reason == "length" else "stop")
        choice = {"text": piece.text, "index": index, "logprobs": None, "finish_reason": reason}
        self.all[index] = choice | {"text": self.all[index]["text"] + piece.text}
        self._tokens[index] = piece.generated_tokens
        return choice

    def usage(self) -> dict[str, int]:
        prompt, generated = sum(self._completion.prompt_tokens), sum(self._tokens)
        total = prompt + generated
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": total}


def _events(completion: Completion, head: dict[str, Any], usage: bool) -> Iterator[dict[str, Any]]:
    choices = _Choices(completion)
    for piece in completion:
        yield head | {"choices": [choices.add(piece)]}
    if usage:
        yield head | {"choices": [], "usage": choices.usage()}


def add_completion_routes(app: FastAPI, handler: Completer, model: str) -> None:
    @app.post("/v1/completions", openapi_extra=completion_schema())
    async def complete(request: Request) -> Response:
        """Continue one prompt or several. The handler's own parameters are taken too."""
        body = await request.body()
        call = Call(request)

        def answer() -> Response:
            data = parse_json(body)
            stream = values.to_flag("stream", data.get("stream") or False)
            completion = _start(handler, data)
            head: dict[str, Any] = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}
            head |= {"created": int(time.time()), "model": model}
            if stream:
                options = data.get("stream_options")
                usage = isinstance(options, dict) and bool(options.get("include_usage"))
                return call.stream(_events(completion, head, usage))
            choices = _Choices(completion)
            for piece in completion:
                choices.add(piece)
            return JSONResponse(head | {"choices": choices.all, "usage": choices.usage()})

        return await call.run(answer)
