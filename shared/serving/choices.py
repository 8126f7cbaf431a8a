"""What OpenAI's two routes for generating text share: their parameters, choices and events."""

import contextlib
import itertools
import secrets
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import Response

from shared import values
from shared.completion import Completion, Piece, Token
from shared.errors import RequestError
from shared.options import Schema
from shared.serving.calls import Call
from shared.serving.schemas import ANY_MODEL

Json = dict[str, Any]
# The members of a choice that hold its text, and its tokens' log-probabilities.
DescribeChoice = Callable[[int, str, Iterator[Token]], Json]

# The handler's parameters that a route sets itself, from those that ask for log-probabilities.
DETAILS = ("details", "decoder_input_details")
_READ_HERE = ("model", "user", "stream", "stream_options", "best_of", *DETAILS)
# Ignoring one of these would give a wrong answer, so a handler that does not read it refuses it.
_OPTIONAL = ("logprobs", "logit_bias", "suffix")


@dataclass(frozen=True)
class RouteParameters:
    """Translates between a route's fields and its handler's parameters."""

    schemas: Mapping[str, Schema]  # of the handler's parameters
    renamed: Mapping[str, str]  # the handler's name for each field that it knows by another
    defaults: Mapping[str, Any]  # by the handler's names

    def read(self, fields: Json) -> Json:
        given = {name: value for name, value in fields.items() if value is not None}
        for name in _OPTIONAL:
            if self.renamed.get(name, name) not in self.schemas and given.pop(name, None):
                raise RequestError(f"{name} is not supported", parameter=name)
        if given.get("best_of", 1) not in (1, given.get("n", 1)):
            raise RequestError("best_of is not supported, unless it equals n", parameter="best_of")
        own = {self.renamed.get(k, k): value for k, value in given.items() if k not in _READ_HERE}
        return {**self.defaults, "seed": secrets.randbits(62), **own}

    @contextlib.contextmanager
    def renaming_refusals(self, **more: str) -> Iterator[None]:
        """Name the field that the client sent. `more` has the field for further parameters."""
        try:
            yield
        except RequestError as error:
            if (name := (self._field_names() | more).get(str(error.parameter))) is None:
                raise
            message = str(error).replace(str(error.parameter), name, 1)
            raise type(error)(message, parameter=name) from None

    def _field_names(self) -> dict[str, str]:
        return {ours: theirs for theirs, ours in self.renamed.items()}

    def fields(self) -> dict[str, Schema]:
        """For /docs and the playground."""
        own = {name: dict(schema) for name, schema in self.schemas.items() if name not in DETAILS}
        # Here the seed is random, and 0 of the likeliest tokens would ask for log-probabilities.
        for name in ("seed", "top_n_tokens"):
            own.get(name, {}).pop("default", None)
        for name, default in self.defaults.items():
            own[name] = own.get(name, {}) | {"default": default}
        names = self._field_names()
        route = {"model": ANY_MODEL, "stream": {"type": "boolean", "default": False}}
        return route | {names.get(name, name): schema for name, schema in own.items()}


class Choices:
    """Numbers the pieces of every sequence as OpenAI does, and counts their tokens."""

    def __init__(self, completion: Completion, describe: DescribeChoice) -> None:
        self._completion, self._describe = completion, describe
        self._tokens = [0] * (len(completion.prompt_tokens) * completion.sequences)

    def _numbered(self) -> Iterator[tuple[int, Piece]]:
        for piece in self._completion:
            index = piece.prompt_index * self._completion.sequences + piece.sequence_index
            self._tokens[index] = piece.generated_tokens
            yield index, piece

    def _choice(self, index: int, pieces: list[Piece]) -> Json:
        ended = pieces[-1].finish_reason if pieces else None
        tokens = itertools.chain.from_iterable(piece.tokens for piece in pieces)
        return {
            "index": index,
            **self._describe(index, "".join(piece.text for piece in pieces), tokens),
            "finish_reason": ended and ("length" if ended == "length" else "stop"),
        }

    def _usage(self) -> dict[str, int]:
        prompt, generated = sum(self._completion.prompt_tokens), sum(self._tokens)
        total = prompt + generated
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": total}

    def reply(self, call: Call, head: Json) -> Response:
        """Wait for the end. Each choice is built as it is written, as it may echo a long prompt."""
        call.accept()
        sequences: list[list[Piece]] = [[] for _ in self._tokens]
        for index, piece in self._numbered():
            sequences[index].append(piece)
        choices = itertools.starmap(self._choice, enumerate(sequences))
        return call.reply(head | {"choices": choices, "usage": self._usage()})

    def stream(self, call: Call, head: Json, options: Any) -> Response:
        """`options` is the request's `stream_options`."""

        def events() -> Iterator[Json]:
            for index, piece in self._numbered():
                yield head | {"choices": [self._choice(index, [piece])]}
            if isinstance(options, dict) and options.get("include_usage"):
                yield head | {"choices": [], "usage": self._usage()}

        return call.stream(events())


def wants_stream(data: Json) -> bool:
    return values.to_flag("stream", data.get("stream") or False)


def reply_head(id_prefix: str, kind: str, model: str) -> Json:
    unique = f"{id_prefix}-{uuid.uuid4().hex}"
    return {"id": unique, "object": kind, "created": int(time.time()), "model": model}
