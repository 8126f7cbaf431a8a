"""A GPU's batch, whose step is one replay of a CUDA graph.

The host gives each beam the entry that it writes next. A table on the device names the entries of
each beam's past, so beams choose their parents there, and reordering them copies no keys.
"""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from shared.generation.batch import Batch, BatchKey, Entry
from shared.generation.block_manager import SCRATCH_ENTRY, entries_of
from shared.generation.model import Model
from shared.generation.stages import Stages
from shared.generation.state import padded_rows
from shared.kernels.cuda_graph import Graphs
from shared.kernels.operators import Heads
from shared.kernels.sizes import power_of_two
from shared.kernels.transfer import upload
from shared.models.decoder import DecoderOnTorch

_SIZE_STEP = 8
_SHORTEST_SPAN = 128


def captured_size(slots: int) -> int:
    """1, 2 or 4, or a multiple of 8."""
    return power_of_two(slots) if slots < _SIZE_STEP else slots + -slots % _SIZE_STEP


class PagedBatch(Batch):
    """`pages` is [2 * layers, kv_heads, entries, head_dim]. Without `graphs`, steps are eager."""

    def __init__(self, key: BatchKey, model: Model, pages: Tensor, graphs: Graphs | None) -> None:
        super().__init__(key, model)
        assert isinstance(model.decoder, DecoderOnTorch)
        self._decoder, self._pages, self._graphs = model.decoder, pages.split(2), graphs
        zeros = functools.partial(torch.zeros, dtype=torch.int32, device=pages.device)
        slots = model.limits.max_sequences
        self._table = zeros(slots, key.beams, key.capacity)
        self._cross_table = zeros(slots, key.encoder_positions)
        self._inputs = zeros(slots, 2 + key.beams)  # its position, its window, its new entries
        self._idle = [0, 1, *[SCRATCH_ENTRY] * key.beams]

    def rehearse(self, stages: Stages, sizes: Iterable[int]) -> None:
        """Step with idle slots alone, which captures these sizes."""
        self._stages = stages
        for size in sizes:
            self._launch([self._idle] * size)

    def _move(self, moves: dict[int, int]) -> None:
        self._state.move(moves, self._table, self._cross_table)

    def _insert(self, newcomers: dict[int, Entry]) -> None:
        """The shared pages hold the encoder's window, and then the prompt but its last token."""
        super()._insert(newcomers)
        windows, prompts = [], []
        for entry in newcomers.values():
            shared, window = entries_of(entry.blocks.shared), entry.request.encoder_positions
            windows.append(shared[:window])
            prompts.append(shared[window : window + entry.length - 1])
        rows = (padded_rows(part, SCRATCH_ENTRY, np.int32) for part in (windows, prompts))
        slots, across, own = upload(self._model.runtime, np.array([*newcomers]), *rows)
        self._cross_table[slots, : across.shape[1]] = across
        self._table[slots, :, : own.shape[1]] = own[:, None]

    def _step(self, entries: list[Entry]) -> Tensor:
        size = len(entries)
        if self._graphs:
            size = captured_size(max(size, *(entry.fixed_slots for entry in entries)))
        idle = [self._idle] * (min(size, len(self._inputs)) - len(entries))
        return self._launch([*map(self._input_of, entries), *idle])[: len(entries)]

    def _input_of(self, entry: Entry) -> list[int]:
        position, beams = entry.length - 1 + entry.steps, self.key.beams
        if entry.steps >= entry.needs.steps or position >= self.key.capacity:
            return self._idle  # it has ended, which the host hears of a step late
        own = map(entry.blocks.own_entry, range(entry.steps * beams, (entry.steps + 1) * beams))
        return [position, entry.request.encoder_positions, *own]

    def _launch(self, inputs: list[list[int]]) -> Tensor:
        slots, span, values = len(inputs), self.key.capacity, np.array(inputs, np.int32)
        self._inputs[:slots] = upload(self._model.runtime, values)[0]
        if self._decoder.torch_decoder.kernels.paged_attention.replaced:
            # The kernel reads only what exists, but plain torch copies the whole span.
            span = min(span, max(_SHORTEST_SPAN, power_of_two(int(values[:, 0].max()) + 1)))
        step = functools.partial(self._forward_and_choose, slots, span)
        if self._graphs is None:
            return step()
        changed = *self._leading(slots).tensors, self._table[:slots]
        return self._graphs.run((slots, span, self._stages), step, changed)

    def _forward_and_choose(self, slots: int, span: int) -> Tensor:
        table = self._table[:slots, :, :span]
        output, parents = self._choose_tokens(self._logits(table), self.key.history)
        if parents is not None:
            table.copy_(table.gather(1, parents[..., None].expand_as(table)))
        return output

    def _logits(self, table: Tensor) -> Tensor:
        decoder, (slots, beams, _) = self._decoder.torch_decoder, table.shape
        inputs, kernels = self._inputs[:slots], decoder.kernels
        positions, windows = inputs[:, :1].expand(-1, beams).contiguous(), inputs[:, 1].contiguous()
        table.scatter_(2, positions[..., None].long(), inputs[:, 2:, None])
        rows, across = (table.flatten(0, 1), positions.flatten()), self._cross_table[:slots]

        def attend(heads: Heads, qkv: Tensor) -> Tensor:
            pages, flat = self._pages[heads.layer], qkv.flatten(0, 1)
            mixed = kernels.paged_attention(heads, flat, decoder.rotary, pages, *rows)
            return mixed.unflatten(0, (slots, beams))

        def attend_across(heads: Heads, queries: Tensor) -> Tensor:
            pages = self._pages[heads.layer]
            return kernels.cross_attention(heads, queries, pages, across, windows)

        x = self._decoder.embed(self._leading(slots).token, positions)
        return decoder.step(x, attend, attend_across if self.key.encoder_positions else None)
