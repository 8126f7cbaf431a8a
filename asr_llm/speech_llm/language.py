"""What the search asks of a language model, and the Llama family's answer to it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from shared.kernels.step_graph import build_if_wanted
from shared.runtime.arena import Step
from shared.runtime.cache import KeyValueCache
from shared.runtime.device import Runtime
from shared.runtime.stepping import GraphSteps, Steps, torch_steps
from speech_llm.llama_graph import compile_step
from speech_llm.llama_torch import Stretch, TorchLlama
from speech_llm.llama_weights import LlamaWeights
from speech_llm.tokens import Ids, Prompt

# Positions in one pass over prompts. A CPU gains nothing from more than its caches hold.
_CPU_PASS, _GPU_PASS = 512, 8192


class Rows(Protocol):
    """A batch of sequences in progress."""

    def read(self, prompts: Sequence[Prompt], /) -> Iterator[None]:
        """Give each prompt a row, and read all but its last token. Yields between passes."""

    def step(self, parents: Sequence[int], tokens: Sequence[int], /) -> Tensor:
        """Make row i row `parents[i]` followed by `tokens[i]`, and give each row's logits."""


class LanguageModel(Protocol):
    width: int
    positions: int
    description: str
    position_bytes: int | None  # of the cache. None if prompts cannot share a batch

    def open(self, rows: int, room: int, /) -> contextlib.AbstractContextManager[Rows]: ...


class Llama:
    """`opening` is the ids that prompts usually begin with, which are read only once."""

    def __init__(self, weights: LlamaWeights, opening: Ids, runtime: Runtime) -> None:
        self.width, self.positions = weights.width, weights.positions
        self._opening = opening
        self._pass = _GPU_PASS if runtime.on_gpu else _CPU_PASS
        table = runtime.place(weights.embeddings())
        self._embed: Callable[[Tensor], Tensor] = lambda ids: table[ids].float()
        graph = build_if_wanted(runtime, lambda: compile_step(weights, runtime.threads))
        if graph is None:  # torch's 8-bit layers are for many rows, and a step has few
            runtime = replace(runtime, int8=False)
        self._torch = network = TorchLlama(weights, runtime, steps=graph is None)
        weights.tensors.refuse_leftovers()

        self._steps: Steps
        if graph is None:
            self._steps = torch_steps(
                lambda ids, at, cache: network.step(table[ids].float(), at, cache),
                weights.layout,
                runtime,
            )
            self.description = f"torch in {runtime.precision}"
        else:
            self._steps = GraphSteps(graph, lambda ids, _: table[ids].float(), weights.layout)
            self.description = f"prompts in {runtime.precision}, steps on the 8-bit graph"
        dtype = runtime.dtype if graph is None else torch.float32
        self.position_bytes: int | None = math.prod(weights.layout.shape(1, 1)) * dtype.itemsize
        self._opening_cache = table.new_zeros(weights.layout.shape(1, len(opening)), dtype=dtype)[
            :, 0
        ]
        if opening:
            network.read([Stretch(self._embedded(opening), 0, self._opening_cache)])

    def _embedded(self, ids: Ids) -> Tensor:
        return self._embed(torch.tensor(ids, dtype=torch.int64))

    @contextlib.contextmanager
    def open(self, rows: int, room: int) -> Iterator[Rows]:
        with self._steps.open(rows, room) as (cache, step):
            yield _LlamaRows(self, KeyValueCache(cache), step)

    def read(self, prompts: Sequence[Prompt], cache: Tensor) -> Iterator[None]:
        waiting: list[Stretch] = []
        for row, prompt in enumerate(prompts):
            waiting.append(self._begin(prompt, cache[:, row]))
            if row == len(prompts) - 1 or sum(len(one.embedded) for one in waiting) >= self._pass:
                if stretches := [one for one in waiting if len(one.embedded)]:
                    self._torch.read(stretches)
                waiting = []
                yield

    def _begin(self, prompt: Prompt, cache: Tensor) -> Stretch:
        """Copy in what the prompt shares with the opening, and give the rest."""
        pairs = list(zip(prompt.before, self._opening, strict=False))
        shared = next((place for place, (a, b) in enumerate(pairs) if a != b), len(pairs))
        cache[:, :, :shared] = self._opening_cache[:, :, :shared]
        before, after = self._embedded(prompt.before[shared:]), self._embedded(prompt.after[:-1])
        return Stretch(torch.cat([before, prompt.frames, after]), shared, cache)


class _LlamaRows:
    def __init__(self, model: Llama, cache: KeyValueCache, step: Step) -> None:
        self._model, self._cache, self._step = model, cache, step

    def read(self, prompts: Sequence[Prompt]) -> Iterator[None]:
        for row, prompt in enumerate(prompts):
            self._cache.grow(row, len(prompt) - 1)
        return self._model.read(prompts, self._cache.tensor)

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        self._cache.follow(parents)
        positions = list(self._cache.lengths)
        for row in range(len(tokens)):
            self._cache.grow(row)
        return self._step(tokens, positions)
