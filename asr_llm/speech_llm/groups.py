"""Group beam search, with the result of transformers 4.51's, the last line to have it built in."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from shared.runtime.beams import Candidates, Hypothesis, top_candidates
from speech_llm.options import ASROptions

# Applies the other penalties, in place, to these beams' scores.
Penalize = Callable[[Tensor, Sequence[Hypothesis]], None]


class _Group:
    """Unlike `BeamSearch`, it picks beams on its last step too, since later groups avoid them."""

    def __init__(self, options: ASROptions, stops: Collection[int]) -> None:
        self._options, self._stops = options, stops
        self._width = options.beams // options.beam_groups
        self.candidate_count = self._width * max(2, 1 + len(stops))
        self.beams = [Hypothesis()] + [Hypothesis(log_probability=-math.inf)] * (self._width - 1)
        self.finished: list[Hypothesis] = []
        self.done = False

    def merit(self, hypothesis: Hypothesis) -> float:
        scale: float = len(hypothesis.totals) ** self._options.length_penalty
        return hypothesis.log_probability / scale

    def advance(self, candidates: Sequence[Candidates]) -> list[int]:
        options = (
            (-(beam.log_probability + score), parent, token)
            for parent, (beam, row) in enumerate(zip(self.beams, candidates, strict=True))
            for score, token in row
        )
        ranked = [
            (parent, self._extended(self.beams[parent], token, -cost))
            for cost, parent, token in heapq.nsmallest(self.candidate_count, options)
        ]
        ended = [one for _, one in ranked[: self._width] if one.stopped]
        self.finished = heapq.nlargest(self._width, self.finished + ended, self.merit)
        self.done = len(self.finished) == self._width and (
            self._options.early_stopping
            or self.merit(self.finished[-1]) >= self.merit(ranked[0][1])
        )
        going = [(parent, one) for parent, one in ranked if not one.stopped][: self._width]
        self.beams = [one for _, one in going]
        return [parent for parent, _ in going]

    def _extended(self, beam: Hypothesis, token: int, total: float) -> Hypothesis:
        stopped = token in self._stops
        tokens = beam.tokens if stopped else (*beam.tokens, token)
        return Hypothesis(tokens, total, stopped, (*beam.totals, total))


class GroupSearch:
    """Groups choose in turn, and each pays for a token that an earlier one has just chosen."""

    def __init__(
        self, options: ASROptions, stops: Collection[int], pad: int, max_new_tokens: int
    ) -> None:
        self._groups = [_Group(options, stops) for _ in range(options.beam_groups)]
        self._penalty, self._pad = options.diversity_penalty, pad
        self._steps_left = max_new_tokens

    @property
    def beams(self) -> list[Hypothesis]:
        """Those of the groups that go on."""
        return [beam for group in self._groups if not group.done for beam in group.beams]

    @property
    def done(self) -> bool:
        return not (self._steps_left and self.beams)

    @property
    def best(self) -> Hypothesis:
        finished = [one for group in self._groups for one in group.finished]
        return max(finished + self.beams, key=self._groups[0].merit)

    def advance(self, scores: Tensor, penalize: Penalize) -> list[int]:
        """Take each beam's log-probabilities. Give the old beam that each new one continues."""
        self._steps_left -= 1
        chosen: Counter[int] = Counter()
        parents: list[int] = []
        row = 0
        for group in self._groups:
            width = len(group.beams)
            if group.done:
                chosen[self._pad] += width  # in transformers a finished group writes padding
                continue
            own = scores[row : row + width]
            if chosen:
                own[:, list(chosen)] -= self._penalty * own.new_tensor(list(chosen.values()))
            penalize(own, group.beams)
            followed = group.advance(top_candidates(own, group.candidate_count))
            chosen.update(beam.tokens[-1] for beam in group.beams)
            if not group.done:
                parents += [row + beam for beam in followed]
            row += width
        return parents
