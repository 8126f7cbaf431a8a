"""A GPU's runner. All of its batches share one paged KV cache."""

import torch
from loguru import logger
from torch import Tensor

from shared.errors import StartupError, TooLargeError
from shared.generation.batch import BatchKey
from shared.generation.block_manager import PAGE_ENTRIES, CacheNeeds, entries_of, pages_for
from shared.generation.model import Model
from shared.generation.paged_batch import PagedBatch, captured_size
from shared.generation.runner import LEAST_CAPACITY, Admitted, ModelRunner
from shared.generation.scheduler import OPEN_SHARE
from shared.generation.sequence import Request, Sequence
from shared.generation.stages import Stages
from shared.kernels.cuda_graph import GraphMemory, Graphs
from shared.kernels.transfer import upload
from shared.runtime.gpu_memory import memory_left_by
from shared.runtime.work import run_to_end
from shared.settings import MEBIBYTE

# A sequence starts with pages for this many steps, so that it is seldom preempted soon after.
_FIRST_STEPS = 32
_USUAL_STEPS = 100  # of a chunk of speech


def paged_needs(request: Request, sequence: Sequence, steps: int, max_positions: int) -> CacheNeeds:
    """A prompt's last token is run by the first step, so its entry is the sequence's own."""
    done, params = len(sequence.tokens), request.params
    shared = request.encoder_positions + min(request.prompt_length + done, max_positions) - 1
    most = params.max_new_tokens - done
    return CacheNeeds(params.beams * min(most, steps + _FIRST_STEPS), shared, params.beams, most)


class PagedRunner(ModelRunner):
    """`usual` is a request with the defaults. The memory and the graphs are prepared for it."""

    def __init__(self, model: Model, usual: Request) -> None:
        super().__init__(model)
        self.reads_late = model.choose is None  # it draws on the host's count of tokens
        self._memory = GraphMemory(model.runtime) if self.reads_late else None
        key, stages = self.batch_key(usual), Stages.of(usual.params, on_cpu=False)
        self.cache_bytes = self._count_pages(key) * self.page_bytes
        self._cache = self._zeros(self.pages)
        logger.info("The KV cache takes {} MiB", self._cache.nbytes // MEBIBYTE)
        if self._memory:
            self._kept.add(key)
            batch = self.batches[key] = self._make_batch(key)
            # The largest go first, so that the others find their working memory already there.
            sizes = {*map(captured_size, range(1, model.limits.max_sequences + 1))}
            most = model.limits.max_sequences
            batch.rehearse(stages, sorted({min(size, most) for size in sizes}, reverse=True))

    def _zeros(self, pages: int) -> Tensor:
        decoder = self.model.decoder
        shape = decoder.spec.cache_shape(1, (1 + pages) * PAGE_ENTRIES)  # and the scratch page
        return torch.zeros(shape, dtype=decoder.cache_dtype, device=decoder.runtime.device)[:, 0]

    def _count_pages(self, key: BatchKey) -> int:
        """All that the largest prefill and step leave, unless a setting or the slots allow less."""
        limits, window = self.model.limits, key.encoder_positions

        def largest_step() -> None:
            if self.reads_late:
                batch = PagedBatch(key, self.model, self._zeros(0), None)
                batch.rehearse(Stages(), [limits.max_sequences])

        left = memory_left_by(self.model.runtime, self._largest_prefill, largest_step)
        least = 2 + pages_for(window + key.beams * min(limits.max_positions, LEAST_CAPACITY))
        if left < least * self.page_bytes:
            raise StartupError("The weights leave too little of this GPU's memory for a KV cache")
        most = limits.max_sequences * (2 + pages_for(window + key.beams * limits.max_positions))
        return max(least, min(most, min(left, limits.cache_bytes) // self.page_bytes - 1))

    def _largest_prefill(self) -> None:
        decoder, tokens = self.model.decoder, self.model.prefill_tokens
        spec, device = decoder.spec, decoder.runtime.device
        window, length = spec.encoder_positions, min(tokens, spec.max_positions)
        count = max(1, tokens // (window or length))
        encoded = [torch.zeros(window, spec.width, device=device)] * count
        prompts = decoder.embed_prompts([[0] * length] * count)
        run_to_end(decoder.prefill(prompts, cross=decoder.pack_cross(encoded) if window else None))

    def cache_needs(self, request: Request, sequence: Sequence, steps: int) -> CacheNeeds:
        needs = paged_needs(request, sequence, steps, self.model.limits.max_positions)
        if pages_for(needs.shared) + pages_for(needs.a_step * (steps + 1)) > self.pages:
            raise TooLargeError(
                f"One sequence needs more than the KV cache's {self._cache.nbytes // MEBIBYTE} MiB "
                "(CACHE_MEGABYTES). Ask for fewer beams or tokens"
            )
        return needs

    def fixed_slots(self, request: Request) -> int:
        """As many as it asks for, or as the cache usually holds."""
        usual = self._window(request) + request.params.beams * _USUAL_STEPS
        return min(request.fixed_slots, max(1, int(self.pages * OPEN_SHARE) // pages_for(usual)))

    def admit(self, prompts: Admitted) -> None:
        """Copy each prompt's keys and values into the pages that its sequences share."""
        if not prompts:
            return
        places = (entries_of(entries[0].blocks.shared) for entries, _ in prompts)
        for (_, prompt), own in zip(prompts, upload(self.model.runtime, *places), strict=True):
            window = 0 if prompt.cross is None else prompt.cross.shape[2]
            if window:
                self._cache.index_copy_(2, own[:window], prompt.cross)
            earlier = prompt.cache[:, :, :-1]
            self._cache.index_copy_(2, own[window : window + earlier.shape[2]], earlier)
        super().admit(prompts)

    def _window(self, request: Request) -> int:
        return self.model.decoder.spec.encoder_positions

    def _make_batch(self, key: BatchKey) -> PagedBatch:
        graphs = Graphs(self._memory) if self._memory and not key.private_to else None
        return PagedBatch(key, self.model, self._cache, graphs)
