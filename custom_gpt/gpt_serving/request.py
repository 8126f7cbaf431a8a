"""One prompt in the engine, and the text that it sends to a stream."""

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
                self._send(sequence, prompt.echoed)

    @property
    def needs_scores(self) -> bool:
        return self.options.scores_prompt and self.scored_prompt is None

    def take_scores(self, scores: Tensor) -> None:
        top = self.params.top_logprobs
        self.scored_prompt = ScoredPrompt(self._tokenizer, self.prompt.tokens, scores, top)
        for sequence in self.sequences:
            self._send(sequence, self.prompt.echoed, self.scored_prompt)

    def watch(self, sequence: Sequence) -> bool:
        continuation = self._continuations[sequence.index]
        text = continuation.push(sequence.tokens[-1])
        ended = continuation.finish_reason is not None
        tokens = []
        if self._describers:
            tokens.append(_describe(self._describers[sequence.index], sequence, -1, last=ended))
        self._send(sequence, text, tokens)
        return ended

    def _send(self, sequence: Sequence, text: str, tokens: Iterable[Token] = ()) -> None:
        reason = self._continuations[sequence.index].finish_reason
        if self._emit and (text or reason or tokens):
            count = len(sequence.tokens)
            self._emit(Piece(self.prompt.index, sequence.index, text, reason, count, tokens))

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
