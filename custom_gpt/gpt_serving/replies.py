"""Finished sequences as JSON. `details` has Text Generation Inference's shape."""

from collections.abc import Iterator
from typing import Any

from gpt_serving.request import TextRequest
from shared.completion import tgi_token, tgi_top_tokens
from shared.generation.sequence import Sequence


def format_reply(request: TextRequest) -> Iterator[dict[str, Any]]:
    """One object for each sequence, made at its turn, since each repeats the prompt."""
    for sequence in request.sequences:
        text = request.continuation(sequence).text
        reply: dict[str, Any] = {"generated_text": request.prompt.echoed + text}
        if request.options.details:
            reply["details"] = _details(request, sequence)
        yield reply


def _details(request: TextRequest, sequence: Sequence) -> dict[str, Any]:
    tokens = request.new_tokens(sequence)
    details: dict[str, Any] = {
        "finish_reason": request.continuation(sequence).finish_reason,
        "generated_tokens": len(tokens),
        "seed": request.params.seed,
        "prefill": [
            {"id": one.id, "text": one.name if one.special else one.text, "logprob": one.logprob}
            for one in request.scored_prompt or ()
        ],
        "tokens": [tgi_token(token) for token in tokens],
    }
    if request.params.top_logprobs:
        details["top_tokens"] = [tgi_top_tokens(token) for token in tokens]
    return details
