"""The parts of sampling that a batch needs. A step runs no others."""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from shared.generation.sequence import MAX_TOP_LOGPROBS, SamplingParams
from shared.kernels.sizes import power_of_two

_EVERY_TOKEN = 2**31


class Stages(NamedTuple):
    """The defaults are all of them."""

    rules: int = -1
    history: bool = True
    repetition: bool = True
    counts: bool = True
    ngrams: bool = True
    min_new_tokens: bool = True
    logit_bias: bool = True
    logprobs: bool = True
    top_logprobs: int = MAX_TOP_LOGPROBS
    draws: bool = True
    top_k: int = _EVERY_TOKEN  # the largest among the slots that have one
    top_p: bool = True
    shortlist: int = _EVERY_TOKEN  # how many of the best tokens a draw must see
    on_cpu: bool = False  # so NumPy can stand in for torch's slow sorts

    @classmethod
    def of(cls, params: SamplingParams, on_cpu: bool) -> "Stages":
        """A GPU rounds the counts up, since it captures a step for each distinct value."""
        top_k, top = 1 if params.greedy else params.top_k, params.top_logprobs
        top_k = top_k if on_cpu or not top_k else power_of_two(top_k)
        return cls(
            rules=params.rules,
            history=params.reads_history,
            repetition=params.repetition_penalty != 1,
            counts=params.counts_tokens,
            ngrams=bool(params.no_repeat_ngram_size),
            min_new_tokens=bool(params.min_new_tokens),
            logit_bias=bool(params.logit_bias),
            logprobs=params.logprobs,
            top_logprobs=top if on_cpu or not top else MAX_TOP_LOGPROBS,
            draws=not params.greedy,
            top_k=top_k,
            top_p=params.top_p < 1,
            shortlist=top_k or _EVERY_TOKEN,
            on_cpu=on_cpu,
        )

    @classmethod
    def union(cls, slots: Iterable["Stages"]) -> "Stages":
        rules, *others = zip(*set(slots), strict=True)
        return cls(functools.reduce(operator.or_, rules), *map(max, others))
