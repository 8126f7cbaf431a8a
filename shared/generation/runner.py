"""What runs the scheduler's plans on a device. There is one for each kind of KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

from shared.generation.batch import Batch, BatchKey, Entry
from shared.generation.block_manager import PAGE_ENTRIES, CacheNeeds
from shared.generation.model import Model
from shared.generation.sequence import Request, Sequence
from shared.kernels.sizes import power_of_two
from shared.models.decoder import Prefilled
from shared.runtime.footprint import CacheShape

Admitted = list[tuple[list[Entry], Prefilled]]  # each prompt, with the sequences that continue it

LEAST_CAPACITY = 2048  # positions. Shorter sequences all share a batch
_IDLE_BATCHES = 2  # kept for the next request, which then finds their memory or graphs ready


class ModelRunner(ABC):
    cache_bytes: int
    reads_late = False  # whether a step's output is read only once the next step has started

    def __init__(self, model: Model) -> None:
        self.model, self.page_bytes = model, PAGE_ENTRIES * model.position_bytes
        self.batches: dict[BatchKey, Batch] = {}
        self._kept: set[BatchKey] = set()  # even while idle

    @property
    def pages(self) -> int:
        return self.cache_bytes // max(1, self.page_bytes)

    def cache_shape(self, usual: Request) -> CacheShape:
        return CacheShape(
            budget_bytes=self.cache_bytes,
            on_gpu=self.model.runtime.host_bound,
            position_bytes=self.model.position_bytes,
            slots=self.model.limits.max_sequences,
            beams=usual.params.beams,
            window=self._window(usual),
            max_positions=self.model.limits.max_positions,
        )

    def batch_key(self, request: Request, private_to: Hashable = None) -> BatchKey:
        params, limit = request.params, self.model.limits.max_positions
        positions = request.prompt_length + params.max_new_tokens - 1
        capacity = min(limit, max(LEAST_CAPACITY, power_of_two(positions)))
        history = len(request.prompt_tokens) + params.max_new_tokens if params.reads_history else 0
        history = capacity + 1 if history <= capacity + 1 else power_of_two(history)
        window = self._window(request)
        return BatchKey(capacity, history, params.beams, params.beam_groups, window, private_to)

    @abstractmethod
    def cache_needs(self, request: Request, sequence: Sequence, steps: int) -> CacheNeeds:
        """Enough for that many steps at least. A sequence that can never fit is refused."""

    def fixed_slots(self, request: Request) -> int:
        """The scheduler's `Ticket.fixed_slots` for this request."""
        return 0

    def admit(self, prompts: Admitted) -> None:
        for entries, prefilled in prompts:
            for entry in entries:
                assert entry.batch
                self._batch(entry.batch).add(entry, prefilled)

    def remove(self, entry: Entry) -> None:
        if entry.batch and (batch := self.batches.get(entry.batch)):
            batch.remove(entry)
            if entry.batch.private_to and not batch.entries:
                del self.batches[entry.batch]

    def discard(self, key: BatchKey) -> None:
        """After a failed step, which may have left the batch half updated and memory short."""
        if key not in self._kept:
            del self.batches[key]

    def _batch(self, key: BatchKey) -> Batch:
        if key not in self.batches:
            idle = [k for k, one in self.batches.items() if not (one.entries or k in self._kept)]
            for unused in idle[: max(0, len(idle) + 1 - _IDLE_BATCHES)]:
                del self.batches[unused]
            self.batches[key] = self._make_batch(key)
        return self.batches[key]

    @abstractmethod
    def _window(self, request: Request) -> int:
        """The encoder positions of its batch."""

    @abstractmethod
    def _make_batch(self, key: BatchKey) -> Batch: ...
