"""vLLM's tokenizer routes, through which lm_eval and others work without the tokenizer's files."""

from typing import IO, Any

from fastapi import FastAPI, Request, Response

from shared import values
from shared.completion import TextTokenizer
from shared.serving.calls import Call
from shared.serving.schemas import TEXT, request_body

_TOKENIZE = {"prompt": TEXT, "add_special_tokens": {"type": "boolean", "default": True}}
_DETOKENIZE = {"tokens": {"type": "array", "items": {"type": "integer", "minimum": 0}}}


def add_tokenizer_routes(app: FastAPI, tokenizer: TextTokenizer) -> None:
    @app.post("/tokenize", openapi_extra=request_body("application/json", _TOKENIZE))
    async def tokenize(request: Request) -> Response:
        """A text's token ids, their count, and the most that the model sees at once."""
        call = Call(request)

        def answer(body: IO[bytes]) -> Response:
            data = call.read_json(body)
            add = data.get("add_special_tokens")
            add = add is None or values.to_flag("add_special_tokens", add)
            tokens = tokenizer.tokenize(data.get("prompt"), add_special_tokens=add)
            sizes = {"count": len(tokens), "max_model_len": tokenizer.max_model_len}
            return call.json_reply({"tokens": iter(tokens), **sizes})

        return await call.run(answer)

    @app.post("/detokenize", openapi_extra=request_body("application/json", _DETOKENIZE))
    async def detokenize(request: Request) -> Response:
        """The text of token ids, special tokens included."""
        call = Call(request)

        def answer(body: IO[bytes]) -> Response:
            tokens = call.read_json(body).get("tokens")
            return call.json_reply({"prompt": tokenizer.detokenize(tokens)})

        return await call.run(answer)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        """The token that ends a text, which an evaluation also puts before one."""
        return {"eos_token": tokenizer.eos_token, "model_max_length": tokenizer.max_model_len}
