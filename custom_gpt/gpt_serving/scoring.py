"""Log-probabilities of a prompt's own tokens, and tokens as replies describe them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpt_serving.tokenizer import GPTTokenizer
from shared.completion import Candidate, Token
from shared.generation.sampler import largest
from shared.generation.stopping import TextDecoder
from shared.kernels.transfer import upload
from shared.runtime.device import Runtime


class PromptScorer:
    """Reduces each block of logits to a few numbers a position, so that no more are ever held.

    A position's row of scores is the log-probability of its target, then the ids of the `top`
    likeliest tokens, then their log-probabilities.
    """

    def __init__(self, targets: Sequence[int], top: int, runtime: Runtime) -> None:
        (self._targets,) = upload(runtime, np.array(targets)[:, None])
        self._top, self._done = top, 0
        self._blocks: list[Tensor] = []

    def __call__(self, logits: Tensor) -> None:
        start, self._done = self._done, self._done + len(logits)
        logprobs = logits.log_softmax(-1)
        columns = [logprobs.gather(1, self._targets[start : self._done])]
        if self._top:
            top_logprobs, top_tokens = largest(logprobs, self._top, not logits.is_cuda)
            columns += [top_tokens, top_logprobs]
        self._blocks.append(torch.cat(columns, 1))

    def scores(self) -> Tensor:
        """All the rows, read from the device at once."""
        scores = torch.cat(self._blocks).cpu()
        if not scores.isfinite().all():
            raise FloatingPointError("The model's scores are NaN. Try another DTYPE")
        return scores


class TokenDescriber:
    """Takes a text's tokens in order, and works out what each adds to the text, and where."""

    def __init__(
        self, tokenizer: GPTTokenizer, before: Sequence[int] = (), offset: int = 0
    ) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._decoder = TextDecoder(tokenizer.decode, before)

    def __call__(
        self, token: int, logprob: float | None, top: Iterable[tuple[int, float]], *, last: bool
    ) -> Token:
        name, special = self._tokenizer.name, self._tokenizer.special
        text = self._decoder.flush([token]) if last else self._decoder.push(token)
        offset, self._offset = self._offset, self._offset + len(text)
        return Token(
            id=token,
            name=name(token),
            text=text,
            offset=offset,
            logprob=logprob,
            special=token in special,
            top=tuple(Candidate(one, name(one), score, one in special) for one, score in top),
        )


@dataclass(frozen=True)
class ScoredPrompt:
    """Its tokens are described as they are read, which keeps that work off the model's thread."""

    tokenizer: GPTTokenizer
    tokens: Sequence[int]
    scores: Tensor  # a PromptScorer's row for each token after the first
    top: int

    def __iter__(self) -> Iterator[Token]:
        describe, count = TokenDescriber(self.tokenizer), len(self.tokens)
        yield describe(self.tokens[0], None, (), last=count == 1)
        middle = 1 + self.scores.shape[1] // 2
        for place, row in enumerate(self.scores.tolist(), 1):
            top = zip(map(int, row[1:middle][: self.top]), row[middle:], strict=False)
            yield describe(self.tokens[place], row[0], top, last=place == count - 1)
