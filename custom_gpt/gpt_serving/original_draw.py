"""The original handler's random draws, which float32 keeps so that its samples stay the same."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shared.generation.sampler import largest
from shared.generation.sequence import SamplingParams


class OriginalDraw:
    """One generator for a prompt, called once a step for all its sequences, running or not.

    So a sequence gets the same tokens whether the others run beside it, later, or not at all.
    """

    def __init__(self, params: SamplingParams, sequences: int) -> None:
        self._params, self._sequences = params, sequences
        self._states: dict[tuple[int, int], Tensor] = {}

    def __call__(self, scores: Tensor, sequences: Sequence[int], step: int) -> Tensor:
        """Tokens [rows, 1] for `scores` [rows, vocabulary]. `sequences` names the rows."""
        params, rows = self._params, list(sequences)
        if params.greedy:
            return scores.argmax(-1, keepdim=True)
        tokens = None
        if params.top_k:
            scores, tokens = largest(scores, params.top_k, not scores.is_cuda)
        weights = (scores / params.temperature).softmax(-1)
        if params.top_p < 1:
            ordered = weights.sort(descending=True).values
            last = (ordered.cumsum(-1)[:, :-1] < params.top_p).sum(-1, keepdim=True)
            weights = weights.masked_fill(weights < ordered.gather(1, last), 0)
        all_rows = weights.new_ones(self._sequences, weights.shape[1])
        all_rows[rows] = weights.nan_to_num(1)  # the engine refuses NaN, for its request alone
        generator = torch.Generator(scores.device).manual_seed(params.seed)
        if step:
            generator.set_state(self._states[rows[0], step])
        picks = torch.multinomial(all_rows, 1, generator=generator)[rows]
        state = generator.get_state()
        for row in rows:  # this step's state stays too, in case the step fails and is run again
            self._states.pop((row, step - 1), None)
            self._states[row, step + 1] = state
        return picks if tokens is None else tokens.gather(1, picks)
