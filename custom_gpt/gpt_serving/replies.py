"""Finished sequences as JSON. `details` has Text Generation Inference's shape."""

from collections.abc import Iterator
from typing import Any

from gpt_serving.engine import TextRequest
from gpt_serving.tokenizer import Tokenizer
from shared.generation.sequence import Sequence
from shared.generation.stopping import TextDecoder


def format_reply(request: TextRequest, tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    """One object for each sequence, made at its turn, since each repeats the prompt."""
    for sequence in request.sequences:
        text = request.continuation(sequence).text
        reply: dict[str, Any] = {"generated_text": request.prompt.shown + text}
        if request.options.details:
            reply["details"] = _details(request, sequence, tokenizer)
        yield reply


def _details(request: TextRequest, sequence: Sequence, tokenizer: Tokenizer) -> dict[str, Any]:
    decoder = TextDecoder(tokenizer.decode, request.prompt.tokens)
    return {
        "finish_reason": request.continuation(sequence).finish_reason,
        "generated_tokens": len(sequence.tokens),
        "seed": request.params.seed,
        "prefill": [],
        "tokens": [
            {
                "id": token,
                "text": decoder.push(token),
                "logprob": logprob,
                "special": token in tokenizer.special,
            }
            for token, logprob in zip(sequence.tokens, sequence.logprobs, strict=True)
        ],
    }
