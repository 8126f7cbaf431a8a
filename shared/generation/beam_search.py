"""Beam search with the result of transformers', and with groups as its release 4.51 had them."""

import itertools
import math

import torch
from torch import Tensor

from shared.generation.sampler import Sampler, largest
from shared.generation.sequence import SamplingParams, Sequence
from shared.generation.stages import Stages
from shared.generation.state import SlotState
from shared.generation.step_output import Searched


def advance_beams(
    logits: Tensor,
    history: Tensor | None,
    state: SlotState,
    stages: Stages,
    sampler: Sampler,
    groups: int,
) -> Searched[Tensor]:
    """Each beam's next token and parent.

    Groups choose in turn, and each pays for a token that an earlier one has just chosen. A beam
    whose score is minus infinity is idle, as are all those of a group that is done.
    """
    logprobs, width = logits.log_softmax(-1), logits.shape[1] // groups
    # Enough that `width` go on, even if every beam's best are all stop tokens.
    count = min(width * max(2, 1 + len(sampler.stop_ids)), logits.shape[2])
    scale = (state.generated[:, 0] + 1) ** state.length_penalty[:, 0]
    chosen: list[Tensor] = []
    going_on, endings, done = [], [], []
    for start in range(0, logits.shape[1], width):
        own = slice(start, start + width)
        scores, old_totals = logprobs[:, own], state.beam_scores[:, own]
        if chosen:
            earlier = torch.cat(chosen, 1)[:, None].expand(-1, width, -1)
            scores.scatter_add_(2, earlier, (-state.diversity_penalty).expand_as(earlier))
        sampler.process(scores, None if history is None else history[:, own], state, stages)
        best, tokens = largest(scores, count, stages.on_cpu)
        totals, picks = (best + old_totals[..., None]).flatten(1).topk(count)
        tokens, parents = tokens.flatten(1).gather(1, picks), picks // count + start
        stops = (tokens[..., None] == sampler.stop_ids).any(2)

        ended = totals.masked_fill(~stops, -torch.inf)
        ended[:, width:].fill_(-torch.inf)  # only one that ranks among the beams may end
        endings.append(torch.stack([tokens, parents, ended], 1))
        finished = torch.cat([state.finished_scores[:, own], ended / scale], 1).topk(width).values
        state.finished_scores[:, own] = finished
        going, order = totals.masked_fill(stops, -torch.inf).topk(width)
        tokens = tokens.gather(1, order)

        worst = finished[:, -1:]
        rival = (totals if groups > 1 else going)[:, :1] / scale
        settled = (worst > -torch.inf) & (state.early_stopping[:, 0].bool() | (rival <= worst))
        done.append(settled | going[:, :1].isneginf())
        if groups > 1:  # in transformers a group that is done writes padding, which others avoid
            chosen.append(tokens.masked_fill(old_totals[:, :1].isneginf(), sampler.pad_token))
            going = going.masked_fill(done[-1], -torch.inf)
        old_totals.copy_(going)
        going_on.append(torch.stack([tokens, parents.gather(1, order), going], 1))
    ends = torch.cat(endings, 2)
    best_end = ends.gather(2, ends[:, 2:].argmax(2, keepdim=True).expand(-1, 3, 1))
    tokens, parents, totals = torch.cat([*going_on, best_end], 2).unbind(1)
    return Searched(tokens, totals, parents, torch.cat(done, 1).all(1, keepdim=True))


class BeamLog:
    """The host's record of one search, from which any hypothesis can be traced back."""

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self._steps: list[Searched[list[float]]] = []
        self._best = (-math.inf, 0, 0)  # its score, its length and its column

    def record(self, output: Searched[list[float]], sequence: Sequence, trace_every: int) -> bool:
        """Update `sequence` if the search has ended or is due to be watched, and say if so."""
        totals, params = output.logprobs, self._params
        self._steps.append(output)
        length, ended = len(self._steps), params.beams
        at_limit = length >= params.max_new_tokens
        for column in (ended, *range(ended)) if at_limit else (ended,):
            score = totals[column] / length**params.length_penalty
            if score > self._best[0]:
                self._best = score, length, column
        sequence.finished = at_limit or bool(output.done[0])
        if sequence.finished:
            _, length, column = self._best
            sequence.stopped = column == ended
        elif trace_every and length % trace_every == 0:
            column = next(beam for beam in range(ended) if totals[beam] > -math.inf)
        else:
            return False
        path = []
        for step in reversed(self._steps[:length]):
            path.append((int(step.tokens[column]), step.logprobs[column]))
            column = int(step.parents[column])
        sequence.tokens = [token for token, _ in reversed(path)]
        running = [0.0, *(total for _, total in reversed(path))]
        sequence.logprobs = [after - before for before, after in itertools.pairwise(running)]
        return True
