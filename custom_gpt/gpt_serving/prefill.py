"""The prompt pass. It scores the prompts that ask for it, and runs a shared prefix only once.

An evaluation sends each question once for every answer, often behind the same examples.
"""

import itertools
import os
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt_serving.request import PromptGroup, TextRequest
from gpt_serving.scoring import PromptScorer
from gpt_serving.scoring_decoder import ScoringDecoder
from shared.generation.model import Prompts
from shared.models.decoder import Decoder, Prefilled
from shared.runtime.work import Work

_KEPT_PREFIXES = 2  # each is a prompt's KV cache, which CACHE_MEGABYTES does not count


@dataclass(frozen=True)
class _Prefix:
    """The prompt that a group prefilled last, whose cache the next one may start from."""

    tokens: list[int]
    cache: Tensor
    scores: Tensor | None


class Prefiller:
    def __init__(self, decoder: Decoder, scoring_decoder: ScoringDecoder) -> None:
        self._decoder, self._scoring_decoder = decoder, scoring_decoder
        # Nothing is shared between calls, so a reply does not depend on what came before it.
        self._prefixes = weakref.WeakKeyDictionary[PromptGroup, _Prefix]()

    def __call__(self, prompts: Prompts) -> Work[list[Prefilled | None]]:
        block = self._decoder.spec.max_positions
        results: list[Prefilled | None] = [None] * len(prompts)
        scored, plain = [], []
        for place, (request, _) in enumerate(prompts):
            if request.needs_scores:
                scored.append(place)
            elif request.params.max_new_tokens:
                plain.append(place)
        for places in filter(None, (scored, plain)):
            requests = [prompts[place][0] for place in places]
            contexts = [
                [*request.prompt.tokens[-block:], *sequence.tokens[-block:]][-block:]
                for request, sequence in map(prompts.__getitem__, places)
            ]
            if self._decoder.runtime.host_bound:
                done = yield from self._in_one_batch(requests, contexts)
            else:  # a CPU gets one at a time, which can reuse the prefix of the one before
                done = [(yield from self._after_its_prefix(requests[0], contexts[0]))]
            for place, prefilled in zip(places, done, strict=True):
                results[place] = prefilled
        return results

    def _in_one_batch(
        self, requests: list[TextRequest], contexts: list[list[int]]
    ) -> Work[list[Prefilled]]:
        prefilled, scores = yield from self._run(requests, contexts, None)
        for request, own in zip(requests, scores, strict=False):
            if request.needs_scores:  # a batch can hold a prompt twice, if its sequences are split
                request.take_scores(own)
        return prefilled

    def _after_its_prefix(self, request: TextRequest, context: list[int]) -> Work[Prefilled]:
        group, prefix, start = request.group, self._prefixes.pop(request.group, None), 0
        if prefix and (prefix.scores is not None or not request.needs_scores):
            # Their last common token runs again, since its logits score the one that differs.
            start = max(0, len(os.path.commonprefix([prefix.tokens, context])) - 1)  # noqa: RUF071
        past = prefix.cache[:, :, :start] if prefix and start else None
        (prefilled,), scored = yield from self._run([request], [context[start:]], past)
        scores = scored[0] if scored else None
        if scores is not None:
            if prefix and prefix.scores is not None:
                scores = torch.cat([prefix.scores[:start], scores])
            request.take_scores(scores)
        group.waiting.discard(request.prompt.index)
        if group.waiting:
            if len(self._prefixes) == _KEPT_PREFIXES:
                del self._prefixes[next(iter(self._prefixes))]
            self._prefixes[group] = _Prefix(context, prefilled.cache, scores)
        return prefilled

    def _run(
        self, requests: list[TextRequest], contexts: list[list[int]], past: Tensor | None
    ) -> Work[tuple[list[Prefilled], list[Tensor]]]:
        """Gives each context's scores too, if its request needs them. All do, or none."""
        decoder = self._scoring_decoder.get() if requests[0].needs_scores else self._decoder
        start = 0 if past is None else past.shape[2]
        embedded = decoder.embed_prompts(contexts, start)
        if not requests[0].needs_scores:
            return (yield from decoder.prefill(embedded, past)), []
        # A context's last position has no target. It is given token 0, and its row is dropped.
        targets = [*itertools.chain.from_iterable([*context[1:], 0] for context in contexts)]
        top = max(request.params.top_logprobs for request in requests)
        scorer = PromptScorer(targets, top, decoder.runtime)
        prefilled = yield from decoder.prefill(embedded, past, watch_logits=scorer)
        return prefilled, [own[:-1] for own in scorer.scores().split([*map(len, contexts)])]
