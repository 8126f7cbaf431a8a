"""Text Generation Inference's events, which `InferenceClient.text_generation` streams."""

from collections.abc import Iterator
from typing import Any

from shared import values
from shared.completion import Completion, Piece, tgi_token, tgi_top_tokens
from shared.errors import RequestError
from shared.options import Parameters
from shared.serving.failures import ErrorReply
from shared.serving.protocols import SupportsCompletion, describe_options

TgiEvent = dict[str, Any]

# For a handler of one's own that gives text, but does not say which tokens it came from.
_UNKNOWN_TOKEN = {"id": 0, "logprob": None, "special": False}


def start_stream(handler: SupportsCompletion, data: dict[str, Any]) -> Iterator[TgiEvent]:
    """A refusal is raised here, before the stream has sent its status of 200."""
    given, prompt = Parameters(data), data.get("inputs")
    if not isinstance(prompt, str | None):
        raise values.refusal("inputs", "one string when streaming", prompt)
    if given.flag("decoder_input_details", False):
        message = "decoder_input_details cannot go with stream"
        raise RequestError(message, parameter="decoder_input_details")
    if given.raw("max_new_tokens") in (0, "0"):
        raise values.refusal("max_new_tokens", "at least 1 when streaming", 0)
    schemas = describe_options(handler)
    details = None
    if given.flag("details", False):
        details = {"seed": given.integer("seed", None, -(2**63), 2**64 - 1)}
        if details["seed"] is None:
            details["seed"] = schemas.get("seed", {}).get("default")
    parameters = dict(data.get("parameters") or {})
    if "details" in schemas:
        parameters["details"] = True
    return _events(handler.complete([prompt or ""], parameters), details)


def _events(completion: Completion, details: TgiEvent | None) -> Iterator[TgiEvent]:
    """Stream the first sequence. The others still run, since a batch's size affects rounding."""
    texts = []
    try:
        for piece in completion:
            if piece.sequence_index:
                continue
            texts.append(piece.text)
            if piece.finish_reason:
                counts = {"generated_tokens": piece.generated_tokens}
                counts["input_length"] = completion.prompt_tokens[0]
                ending = details and {"finish_reason": piece.finish_reason, **counts, **details}
                yield _event(piece) | {"generated_text": "".join(texts), "details": ending}
                return
            if piece.generated_tokens:  # a piece before the first token is the prompt
                yield _event(piece)
    except Exception as error:
        yield ErrorReply.of(error).noted().body(openai=False) | {"error_type": "generation"}
    finally:
        completion.cancel()


def _event(piece: Piece) -> TgiEvent:
    """The token's text is the piece's, which holds back what may be the start of a stop string."""
    token = next(iter(piece.tokens), None)
    event = {
        "index": piece.generated_tokens,
        "token": (tgi_token(token) if token else _UNKNOWN_TOKEN) | {"text": piece.text},
        "generated_text": None,
        "details": None,
    }
    return event | {"top_tokens": tgi_top_tokens(token)} if token and token.top else event
