"""vLLM's tokenizer routes, through which lm_eval and others work without the tokenizer's files."""

from typing import Any

from fastapi import FastAPI, Response

from shared import values
from shared.completion import TextTokenizer
from shared.serving.calls import Call, json_route
from shared.serving.schemas import TEXT

_TOKENIZE = {"prompt": TEXT, "add_special_tokens": {"type": "boolean", "default": True}}
_DETOKENIZE = {"tokens": {"type": "array", "items": {"type": "integer", "minimum": 0}}}


def add_tokenizer_routes(app: FastAPI, tokenizer: TextTokenizer) -> None:
    @json_route(app, "/tokenize", _TOKENIZE)
    def tokenize(call: Call, data: dict[str, Any]) -> Response:
        """A text's token ids, their count, and the most that the model sees at once."""
        add = data.get("add_special_tokens")
        add = add is None or values.to_flag("add_special_tokens", add)
        call.accept()
        tokens = tokenizer.tokenize(data.get("prompt"), add_special_tokens=add)
        sizes = {"count": len(tokens), "max_model_len": tokenizer.max_model_len}
        return call.reply({"tokens": iter(tokens), **sizes})

    @json_route(app, "/detokenize", _DETOKENIZE)
    def detokenize(call: Call, data: dict[str, Any]) -> Response:
        """The text of token ids, special tokens included."""
        call.accept()
        return call.reply({"prompt": tokenizer.detokenize(data.get("tokens"))})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        """The token that ends a text, which an evaluation also puts before one."""
        return {"eos_token": tokenizer.eos_token, "model_max_length": tokenizer.max_model_len}
