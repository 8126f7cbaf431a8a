"""A CPU's runner. Each batch has a dense cache, of which only the written part costs memory.

A sequence reserves all that it may write. A wider batch gains little here, and a preemption would
cost a whole prefill.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shared.generation.batch import Batch, BatchKey, Entry
from shared.generation.block_manager import CacheNeeds
from shared.generation.dense_cache import make_cache
from shared.generation.model import Model
from shared.generation.runner import ModelRunner
from shared.generation.sequence import Request, Sequence
from shared.models.decoder import DecoderOnKernels, Prefilled


class DenseBatch(Batch):
    def __init__(self, key: BatchKey, model: Model) -> None:
        super().__init__(key, model)
        slots = model.limits.max_sequences
        self._cache = model.own_cache() or make_cache(
            model.decoder, slots, key.capacity, key.beams, key.encoder_positions
        )
        self._prefill_logits: dict[int, Tensor] = {}
        # Of each slot, the positions that the next step attends to and the history that it fills.
        self._lengths = np.zeros((slots, 2), np.int64)

    def add(self, entry: Entry, prompt: Prefilled) -> int:
        request, done, logits = entry.request, len(entry.sequence.tokens), prompt.logits
        # It leaves after one token if it ends, or if its window has to slide.
        at_limit = prompt.length == self._model.limits.max_positions
        is_last = at_limit or request.params.max_new_tokens - done == 1
        if is_last and logits is not None and isinstance(prompt.cache, Tensor):
            # Nothing will read this copy of the prompt's cache, which can be 100 MB a slot.
            prompt = replace(prompt, length=1, cache=prompt.cache[:, :, :1])
        slot = super().add(entry, prompt)
        if logits is not None:
            self._prefill_logits[slot] = logits
        history = len(request.prompt_tokens) + done + 1 if request.params.reads_history else 0
        self._lengths[slot] = prompt.length, history
        self._cache.insert(slot, prompt)
        return slot

    def remove(self, entry: Entry) -> int | None:
        if (slot := super().remove(entry)) is not None:
            self._prefill_logits.pop(slot, None)
            self._cache.free(slot, int(self._lengths[slot, 0]))
        return slot

    def _move(self, moves: dict[int, int]) -> None:
        super()._move(moves)
        for source, target in moves.items():
            self._lengths[target] = self._lengths[source]
            if source in self._prefill_logits:
                self._prefill_logits[target] = self._prefill_logits.pop(source)
            self._cache.move(source, target, int(self._lengths[source, 0]))

    def _step(self, entries: list[Entry]) -> Tensor:
        length, history = self._lengths[: len(entries)].max(0).tolist()
        self._lengths[: len(entries)] += 1
        output, parents = self._choose_tokens(self._logits(len(entries), length), history)
        if parents is not None:
            self._cache.reorder(parents, length)
        return output

    def _logits(self, slots: int, length: int) -> Tensor:
        """Newcomers have theirs from the prefill, so those in the last slots need no step."""
        prefilled, self._prefill_logits = self._prefill_logits, {}
        known: list[Tensor] = []
        while slots - 1 in prefilled:
            slots -= 1
            known.insert(0, prefilled.pop(slots).expand(1, self.key.beams, -1))
        if not slots:
            return torch.cat(known)
        state = self._leading(slots)
        logits = self._cache.forward(state.token, state.position[:, 0, 0], length)
        for slot, own in prefilled.items():
            logits[slot] = own
        return torch.cat([logits, *known]) if known else logits


class DenseRunner(ModelRunner):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.cache_bytes = model.limits.cache_bytes

    def cache_needs(self, request: Request, sequence: Sequence, steps: int) -> CacheNeeds:
        params, limit = request.params, self.model.limits.max_positions
        positions = min(request.prompt_length + params.max_new_tokens - 1, limit)
        return CacheNeeds(own=params.beams * positions + request.encoder_positions)

    def _window(self, request: Request) -> int:
        """On the kernels each slot keeps its own window, and on torch a batch has one."""
        if request.encoder_positions and isinstance(self.model.decoder, DecoderOnKernels):
            return self.model.decoder.spec.encoder_positions
        return request.encoder_positions

    def _make_batch(self, key: BatchKey) -> Batch:
        return DenseBatch(key, self.model)
