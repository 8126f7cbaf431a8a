"""Draw next tokens from a seeded stream, so that a prompt's text depends on no other prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

LARGEST_SEED = 2**64 - 1
_COLDEST = 1e-5  # dividing by less overflows, and would pick the best token anyway
_BLOCK = 32


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 50  # 0 keeps every token
    top_p: float = 1.0  # of what top_k leaves, as in transformers
    seed: int | None = None  # None samples afresh


class Sampler:
    """The stream of draws for one prompt's sequences.

    Each step draws for all of them, wanted or not. So a sequence gets the same tokens whether
    the others run beside it, run later with a sampler of their own, or have finished.
    """

    def __init__(self, rule: Sampling, device: torch.device, sequences: int = 1) -> None:
        self._rule, self._sequences = rule, sequences
        self._generator = torch.Generator(device)
        if rule.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(rule.seed)

    def draw(self, scores: Tensor, sequences: Sequence[int] = (0,)) -> Tensor:
        """One token for each row of `scores` [rows, vocabulary]. `sequences` names the rows."""
        rule = self._rule
        if rule.temperature < _COLDEST:
            return scores.argmax(-1)
        tokens = None
        if rule.top_k:
            scores, tokens = largest(scores, rule.top_k)
        weights = (scores.float() / rule.temperature).softmax(-1)
        if rule.top_p < 1:
            weights = _keep_nucleus(weights, rule.top_p)
        rows = list(sequences)
        everyone = weights.new_ones(self._sequences, weights.shape[1])
        everyone[rows] = weights
        picks = torch.multinomial(everyone, 1, generator=self._generator)[rows]
        return (picks if tokens is None else tokens.gather(1, picks))[:, 0]


def largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` best scores in descending order, and their tokens."""
    rows, size = scores.shape
    columns = size // _BLOCK
    if scores.is_cuda or columns <= 4 * count:
        best, tokens = scores.topk(min(count, size))
        return best, tokens
    # topk is slow on a CPU. Fold the row into columns: the best lie in those with the best maxima.
    folded = columns * _BLOCK
    peaks = scores[:, :folded].unflatten(1, (_BLOCK, columns)).amax(1)
    inside = peaks.topk(count, sorted=False).indices[..., None] + torch.arange(0, folded, columns)
    shortlist = torch.cat([inside.flatten(1), torch.arange(folded, size).expand(rows, -1)], 1)
    best, places = scores.gather(1, shortlist).topk(count)
    return best, shortlist.gather(1, places)


def _keep_nucleus(weights: Tensor, top_p: float) -> Tensor:
    """Zero all but the fewest likeliest tokens whose weights reach `top_p`."""
    if weights.is_cuda:
        ordered = weights.sort(descending=True).values
    else:  # NumPy sorts a vocabulary many times faster
        ordered = torch.from_numpy(np.sort(weights.numpy())).flip(-1)
    last = (ordered.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return weights.masked_fill(weights < ordered.gather(1, last), 0)


def penalize_counts(
    scores: Tensor, generated: Sequence[Sequence[int]], presence: float, frequency: float
) -> None:
    """OpenAI's penalties, in place: once for a token already generated, and once for each use."""
    if not (presence or frequency):
        return
    for row, history in zip(scores, generated, strict=True):
        seen, counts = torch.tensor(history, dtype=torch.int64).unique(return_counts=True)
        row[seen.to(row.device)] -= (presence + frequency * counts).to(row)
