"""Beam search over plain numbers, with the same result as transformers'."""

import heapq
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from shared.runtime.sampling import largest

Candidates = Sequence[tuple[float, int]]  # one row's likeliest (log-probability, token) pairs


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...] = ()  # without the prompt or the stop token
    log_probability: float = 0.0  # with the stop token
    stopped: bool = False  # by a stop token, rather than by the limit
    totals: tuple[float, ...] = ()  # the log-probability after each step


def top_candidates(scores: Tensor, count: int) -> list[Candidates]:
    """Each row's `count` best, in one transfer from the device."""
    best, tokens = largest(scores, min(count, scores.shape[1]))
    return [
        list(zip(*row, strict=True)) for row in zip(best.tolist(), tokens.tolist(), strict=True)
    ]


class BeamSearch:
    """One prompt's search. A width of 1 with `early_stopping` takes the best token each step."""

    def __init__(
        self,
        width: int,
        stop_tokens: Collection[int],
        max_new_tokens: int,
        length_penalty: float = 1.0,
        early_stopping: bool = True,
    ) -> None:
        self.width = width
        # Enough that `width` go on, even if every beam's best are all stop tokens.
        self.candidate_count = width * max(2, 1 + len(stop_tokens))
        self.beams = [Hypothesis()] + [Hypothesis(log_probability=-math.inf)] * (width - 1)
        self.done = False
        self._stop_tokens = stop_tokens
        self._max_new_tokens = max_new_tokens
        self._length_penalty = length_penalty
        self._early_stopping = early_stopping
        self._finished: list[tuple[float, Hypothesis]] = []

    @property
    def best(self) -> Hypothesis:
        return self._finished[0][1] if self._finished else self.beams[0]

    def advance(self, candidates: Sequence[Candidates]) -> list[int]:
        """Take one list for each beam. Give the old beam that each new one continues."""
        length = len(self.beams[0].tokens) + 1
        scale = length**self._length_penalty
        options = (
            (-(beam.log_probability + score), parent, token)
            for parent, (beam, row) in enumerate(zip(self.beams, candidates, strict=True))
            for score, token in row
            if beam.log_probability + score > -math.inf
        )
        going: list[tuple[int, Hypothesis]] = []
        for rank, (cost, parent, token) in enumerate(
            heapq.nsmallest(self.candidate_count, options)
        ):
            stopped = token in self._stop_tokens
            tokens = self.beams[parent].tokens + (() if stopped else (token,))
            hypothesis = Hypothesis(tokens, -cost, stopped, (*self.beams[parent].totals, -cost))
            if stopped or length >= self._max_new_tokens:
                if rank < self.width:
                    self._finished.append((-cost / scale, hypothesis))
            elif len(going) < self.width:
                going.append((parent, hypothesis))
        self._finished = sorted(self._finished, key=lambda pair: -pair[0])[: self.width]

        self.done = not going or (
            len(self._finished) == self.width
            and (
                self._early_stopping or going[0][1].log_probability / scale <= self._finished[-1][0]
            )
        )
        if self.done:
            return []
        # Masks can leave fewer options than beams. The spare beams idle, and never win.
        parent, first = going[0]
        going += [(parent, Hypothesis(first.tokens, -math.inf))] * (self.width - len(going))
        self.beams = [hypothesis for _, hypothesis in going]
        return [parent for parent, _ in going]
