"""What a handler's `complete` gives: text as it is produced, for a server to stream."""

import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class Candidate(NamedTuple):
    """One of the likeliest tokens at a position."""

    id: int
    name: str  # its text alone, or OpenAI's `bytes:\xe2\x80` if that is no whole character
    logprob: float
    special: bool


class Token(NamedTuple):
    """A token of a prompt or of its continuation."""

    id: int
    name: str  # as a Candidate's
    text: str  # what it adds. A character that spans tokens belongs to the last of them
    offset: int  # of that text, in characters from the prompt's start
    logprob: float | None  # None for a prompt's first token
    special: bool
    top: tuple[Candidate, ...] = ()


def tgi_token(token: Token) -> dict[str, Any]:
    """As Text Generation Inference writes it, in `details` and in a stream."""
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def tgi_top_tokens(token: Token) -> list[dict[str, Any]]:
    return [
        {"id": one.id, "text": one.name, "logprob": one.logprob, "special": one.special}
        for one in token.top
    ]


@dataclass(frozen=True)
class Piece:
    """More of one sequence's text. Each sequence's last piece, and no other, has a reason."""

    prompt_index: int
    sequence_index: int
    text: str
    finish_reason: FinishReason | None
    generated_tokens: int  # by this sequence so far
    # With `details`, the new token. With `decoder_input_details`, a first piece has the prompt's.
    tokens: Iterable[Token] = ()


# A function is called for its pieces by whoever iterates, which spares the model's thread.
Later = Callable[[], Iterable[Piece]]
Emit = Callable[[Piece | Later], None]


class Completion:
    """One request under way. Iterate over it once; a failure of the model is raised there.

    With `return_full_text`, which is the default, each sequence's first piece is its prompt.
    """

    def __init__(
        self,
        prompt_tokens: Sequence[int],
        sequences: int,
        start: Callable[[Emit], Sequence[Future[Any]]],
    ) -> None:
        self.prompt_tokens = tuple(prompt_tokens)  # the length of each prompt
        self.sequences = sequences  # for each prompt
        self._arrivals: queue.SimpleQueue[Piece | Later | Future[Any]] = queue.SimpleQueue()
        self._futures = start(self._arrivals.put)
        for future in self._futures:
            future.add_done_callback(self._arrivals.put)

    def __iter__(self) -> Iterator[Piece]:
        running = len(self._futures)
        try:
            while running:
                arrival = self._arrivals.get()
                if isinstance(arrival, Piece):
                    yield arrival
                elif callable(arrival):
                    yield from arrival()
                elif arrival.cancelled():
                    return
                else:
                    arrival.result()
                    running -= 1
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Stop the work and end the iteration. Any thread may call it, any number of times."""
        for future in self._futures:
            future.cancel()


class Completer(Protocol):
    def complete(self, prompts: Sequence[str | Sequence[int]], parameters: Any, /) -> Completion:
        """Raise RequestError at once, or start generating."""


@runtime_checkable
class TextTokenizer(Protocol):
    """A handler's `tokenizer`, which gives the server /tokenize and /detokenize."""

    max_model_len: int
    eos_token: str | None

    def tokenize(self, prompt: Any, *, add_special_tokens: bool) -> Sequence[int]: ...

    def detokenize(self, tokens: Any) -> str: ...
