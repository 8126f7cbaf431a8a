"""One prompt in the engine, and the text that it sends to a stream."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from gpt_serving.options import GenerationOptions, TextPrompt
from gpt_serving.original_draw import OriginalDraw
from gpt_serving.scoring import ScoredPrompt, TokenDescriber
from gpt_serving.tokenizer import GPTTokenizer
from shared.completion import Emit, Piece, Token
from shared.generation.sequence import Request, Sequence
from shared.generation.stopping import Continuation


class PromptGroup:
    """The prompts of one call, which may reuse each other's prefill."""

    def __init__(self, count: int) -> None:
        self.waiting = set(range(count))


class TextRequest(Request):
    """Its tokens are decoded at each step only for a stream, or to find stop strings."""

    resumes = True

    def __init__(
        self,
        prompt: TextPrompt,
        options: GenerationOptions,
        tokenizer: GPTTokenizer,
        emit: Emit | None,
        group: PromptGroup | None = None,
    ) -> None:
        params = replace(options.sampling, max_new_tokens=prompt.stopping.max_new_tokens)
        # Penalties only ask whether a token is there, so a long prompt counts each of them once.
        seen = [*(prompt.distinct_tokens if params.reads_history else ()), prompt.tokens[-1]]
        super().__init__(params, len(prompt.tokens), seen, options.sequences)
        self.prompt, self.options, self.group = prompt, options, group or PromptGroup(1)
        self._tokenizer, self._emit = tokenizer, emit
        self.scored_prompt: ScoredPrompt | None = None
        self.original_draw = OriginalDraw(params, options.sequences)
        self.watch_every = int(bool(emit or prompt.stopping.strings))
        self._continuations = [
            Continuation(prompt.stopping, tokenizer.decode, prompt.tokens) for _ in self.sequences
        ]
        self._describers = [self._describer() for _ in self.sequences if emit and options.details]
        if not options.scores_prompt:
            for sequence in self.sequences:
                self._send(self._pieces(sequence, prompt.echoed))

    @property
    def needs_scores(self) -> bool:
        return self.options.scores_prompt and self.scored_prompt is None

    def take_scores(self, scores: Tensor) -> None:
        top = self.params.top_logprobs
        self.scored_prompt = ScoredPrompt(self._tokenizer, self.prompt.tokens, scores, top)
        for sequence in self.sequences:
            self._send(self._pieces(sequence, self.prompt.echoed, self.scored_prompt))

    def watch(self, sequence: Sequence) -> bool:
        """Only stop strings need the text on the model's thread, to end at a repeatable step."""
        pieces = functools.partial(self._push, sequence, len(sequence.tokens) - 1)
        if self._emit and not self.prompt.stopping.strings:
            self._emit(pieces)
            return False
        self._send(pieces())
        return self._continuations[sequence.index].finish_reason is not None

    def _push(self, sequence: Sequence, place: int) -> list[Piece]:
        continuation, tokens = self._continuations[sequence.index], []
        text = continuation.push(sequence.tokens[place])
        if self._describers:
            last = continuation.finish_reason is not None
            tokens.append(_describe(self._describers[sequence.index], sequence, place, last=last))
        return self._pieces(sequence, text, tokens)

    def _pieces(self, sequence: Sequence, text: str, tokens: Iterable[Token] = ()) -> list[Piece]:
        own = self._continuations[sequence.index]
        place, reason = (self.prompt.index, sequence.index), own.finish_reason
        piece = Piece(*place, text, reason, len(own.tokens), tokens)
        return [piece] if text or reason or tokens else []

    def _send(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if self._emit:
                self._emit(piece)

    def _describer(self) -> TokenDescriber:
        return TokenDescriber(self._tokenizer, self.prompt.tokens, self.prompt.characters)

    def new_tokens(self, sequence: Sequence) -> list[Token]:
        describer, count = self._describer(), len(sequence.tokens)
        return [_describe(describer, sequence, n, last=n == count - 1) for n in range(count)]

    def continuation(self, sequence: Sequence) -> Continuation:
        """A finished sequence's text, and why it ended."""
        continuation = self._continuations[sequence.index]
        if not continuation.finish_reason:
            continuation.extend(sequence.tokens)
        return continuation

    def result(self) -> "TextRequest":
        return self


def _describe(describer: TokenDescriber, sequence: Sequence, place: int, *, last: bool) -> Token:
    top = sequence.top_logprobs[place].items() if sequence.top_logprobs else ()
    return describer(sequence.tokens[place], sequence.logprobs[place], top, last=last)


def make_requests(
    prompts: list[TextPrompt],
    options: GenerationOptions,
    tokenizer: GPTTokenizer,
    emit: Emit | None,
) -> list[TextRequest]:
    """In the order of their tokens, so that prompts which start alike follow each other."""
    group = PromptGroup(len(prompts))
    requests = [TextRequest(prompt, options, tokenizer, emit, group) for prompt in prompts]
    return sorted(requests, key=lambda request: request.prompt.tokens)
