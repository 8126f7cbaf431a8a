"""A CPU batch's keys and values, and the decoder's step on them."""

import contextlib
import functools
import math
import mmap
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from shared.models.decoder import Decoder, DecoderOnKernels, DecoderOnTorch, Prefilled
from shared.models.dense_attention import DenseAttention, dense_cross_attention
from shared.models.native_decoder import PackedCross

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13
# Fresh pages are slow, so freed slots keep theirs, up to this much in a batch.
_KEPT_BYTES = 256 * 2**20


class Cache(Protocol):
    """The slots in use are the leading ones. `length` covers the longest of them."""

    def insert(self, slot: int, prompt: Prefilled) -> None: ...

    def move(self, source: int, target: int, length: int) -> None: ...

    def free(self, slot: int, length: int) -> None: ...

    def forward(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        """From tokens [slots, beams] and positions [slots] to logits [slots, beams, vocabulary]."""

    def reorder(self, parents: Tensor, length: int) -> None:
        """Make each beam continue the one of its slot that `parents` [slots, beams] names."""


class _Memory:
    """Zeros [layers, slots, ...], of which a page costs nothing until it is written."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
        self.tensor = torch.frombuffer(self._pages, dtype=dtype).view(*shape)
        with contextlib.suppress(OSError):  # a kernel without huge pages refuses the advice
            self._pages.madvise(mmap.MADV_NOHUGEPAGE)

    def release(self, slot: int) -> None:
        """Give a slot's whole pages back to the system. They read as zeros again."""
        layers, slots = self.tensor.shape[:2]
        size = self.tensor[0, 0].nbytes
        for start in range(slot * size, layers * slots * size, slots * size):
            first = start + -start % mmap.PAGESIZE
            whole = (start + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
            if whole > 0:
                self._pages.madvise(mmap.MADV_DONTNEED, first, whole)


class _BeamCache:
    """A slot's beams lie side by side, and reordering copies no keys: see `DenseAttention`."""

    def __init__(
        self, decoder: Decoder, slots: int, capacity: int, beams: int, window: int
    ) -> None:
        self._beams, self._window, self._position_bytes = beams, window, decoder.position_bytes
        *outer, head_dim = decoder.spec.cache_shape(slots, capacity)
        self._memory = [_Memory((*outer, beams, head_dim), decoder.cache_dtype)]
        self._kv = self._memory[0].tensor
        # For each beam and position, the beam that first wrote it.
        self._ancestry = torch.zeros(slots, beams, capacity, dtype=torch.uint8)
        self._touched = [0] * slots  # positions of each slot whose pages are still held

    def insert(self, slot: int, prompt: Prefilled) -> None:
        self._kv[:, slot, :, : prompt.cache.shape[2]] = prompt.cache[:, :, :, None]
        self._ancestry[slot] = 0

    def move(self, source: int, target: int, length: int) -> None:
        self._kv[:, target, :, :length] = self._kv[:, source, :, :length]
        self._ancestry[target] = self._ancestry[source]
        self.free(source, length)

    def free(self, slot: int, length: int) -> None:
        self._touched[slot] = max(self._touched[slot], length * self._beams + self._window)
        if sum(self._touched) * self._position_bytes > _KEPT_BYTES:
            self._touched[slot] = 0
            for memory in self._memory:
                memory.release(slot)

    def reorder(self, parents: Tensor, length: int) -> None:
        before = self._ancestry[: len(parents), :, :length]
        before.copy_(before.gather(1, parents[..., None].expand_as(before)))


class TorchCache(_BeamCache):
    def __init__(self, decoder: DecoderOnTorch, slots: int, *sizes: int) -> None:
        super().__init__(decoder, slots, *sizes)
        self._decoder, self._cross = decoder, None
        if self._window:
            shape = decoder.spec.cache_shape(slots, self._window)
            self._memory.append(_Memory(shape, decoder.cache_dtype))
            self._cross = self._memory[1].tensor

    def insert(self, slot: int, prompt: Prefilled) -> None:
        super().insert(slot, prompt)
        if self._cross is not None:
            self._cross[:, slot] = prompt.cross

    def move(self, source: int, target: int, length: int) -> None:
        if self._cross is not None:
            self._cross[:, target] = self._cross[:, source]
        super().move(source, target, length)

    def free(self, slot: int, length: int) -> None:
        # Masked attention still multiplies by stale values, and NaN times zero is NaN.
        self._kv[:, slot, :, :length] = 0
        super().free(slot, length)

    def forward(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        decoder, spec, (slots, beams) = (
            self._decoder.torch_decoder,
            self._decoder.spec,
            tokens.shape,
        )
        if beams > 1:
            own = torch.arange(beams, dtype=torch.uint8)[:, None].expand(slots, -1, -1)
            self._ancestry[:slots].scatter_(2, positions[:, None, None].expand_as(own), own)
        stored = self._kv[:, :slots, :, :length], self._ancestry[:slots, :, :length]
        attend = DenseAttention(*stored, positions, decoder.rotary, spec.heads // spec.kv_heads)
        cross = None
        if self._cross is not None:
            cross = functools.partial(dense_cross_attention, self._cross[:, :slots])
        return decoder.step(self._decoder.embed(tokens, positions[:, None]), attend, cross)


class NativeCache(_BeamCache):
    """Cross-attention's keys stay where the prefill wrote them, each with its own window."""

    def __init__(self, decoder: DecoderOnKernels, *sizes: int) -> None:
        super().__init__(decoder, *sizes)
        self._decoder = decoder
        self._cross: dict[int, PackedCross] = {}

    def insert(self, slot: int, prompt: Prefilled) -> None:
        super().insert(slot, prompt)
        if prompt.cross:
            self._cross[slot] = prompt.cross

    def move(self, source: int, target: int, length: int) -> None:
        if self._cross:
            self._cross[target] = self._cross[source]
        super().move(source, target, length)

    def free(self, slot: int, length: int) -> None:
        self._cross.pop(slot, None)
        super().free(slot, length)

    def forward(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        slots, beams = tokens.shape
        return self._decoder.native_decoder.forward(
            self._decoder.embed(tokens, positions[:, None])[:, None],
            positions.contiguous(),
            self._kv,
            scored=slots * beams,
            ancestry=self._ancestry,
            cross=[self._cross[slot] for slot in range(slots)] if self._cross else (),
        ).view(slots, beams, -1)


def make_cache(
    decoder: Decoder, slots: int, capacity: int, beams: int = 1, window: int = 0
) -> Cache:
    """Each beam holds `capacity` positions, and each slot an encoder's `window`."""
    if isinstance(decoder, DecoderOnKernels):
        return NativeCache(decoder, slots, capacity, beams, window)
    assert isinstance(decoder, DecoderOnTorch)
    return TorchCache(decoder, slots, capacity, beams, window)
