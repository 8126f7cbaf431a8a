"""Add a step's output to its sequence, on the host."""

import math
from collections.abc import Collection

from shared.generation.batch import Entry
from shared.generation.step_output import Searched, StepOutput


def record(entry: Entry, output: StepOutput[list[float]], stop_tokens: Collection[int]) -> bool:
    """Whether the sequence has ended, by its own rules or because its request says so."""
    request, sequence = entry.request, entry.sequence
    params, every = request.params, request.watch_every
    if not output.logprobs[0] < math.inf:
        raise FloatingPointError("The model's scores are NaN. Try another DTYPE")
    if isinstance(output, Searched):
        assert entry.beam_log
        if not entry.beam_log.record(output, sequence, every):
            return False
    else:
        sequence.tokens.append(token := int(output.tokens[0]))
        sequence.logprobs.append(output.logprobs[0])
        if params.top_logprobs:
            tokens = map(int, output.top_tokens[: params.top_logprobs])
            sequence.top_logprobs.append(dict(zip(tokens, output.top_logprobs, strict=False)))
        sequence.stopped = token in stop_tokens and not params.ignore_eos
        sequence.finished = sequence.stopped or len(sequence.tokens) >= params.max_new_tokens
    is_due = every and len(sequence.tokens) % every == 0
    return bool(is_due and request.watch(sequence)) or sequence.finished
