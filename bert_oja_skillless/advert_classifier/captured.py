"""The packed model on a GPU, where a batch is one replay of a CUDA graph.

Texts lie end to end, and only the batch's totals are rounded up, to a short list of sizes.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from advert_classifier.families import EncoderWeights
from advert_classifier.packed import PackedModel
from advert_classifier.plan import SHORT_TOKENS
from advert_classifier.tokens import Tokens
from shared.kernels.cuda_graph import GraphMemory, Graphs
from shared.kernels.operators import Packing, starts_of
from shared.kernels.sizes import power_of_two, rounded_rows
from shared.kernels.transfer import HostCopy, upload
from shared.runtime.device import Runtime

GPU_TOKENS = 16_384  # in one batch

_FEWEST_TOKENS = 64
_TOKENS_A_TEXT = 8  # A batch has places for texts this short. An empty place costs almost nothing


class CapturedModel:
    def __init__(self, weights: EncoderWeights, runtime: Runtime) -> None:
        self._model, self._runtime = PackedModel(weights, runtime), runtime
        self._graphs = Graphs(GraphMemory(runtime))
        self._running: HostCopy | None = None
        empty = functools.partial(torch.empty, dtype=torch.int32, device=runtime.device)
        self._fixed = functools.cache(empty)  # the graphs' inputs, by their size
        self._launch(np.zeros((3, 1), np.int64), np.ones(1, np.int64), graphed=False)  # the checks
        sizes = {rounded_rows(n, _FEWEST_TOKENS) for n in range(1, GPU_TOKENS, _FEWEST_TOKENS)}
        for tokens in sorted(sizes, reverse=True):  # the largest makes room for the others
            self._launch(np.zeros((3, tokens), np.int64), np.full(tokens // 32, 32))

    def start(self, batch: Sequence[Tokens]) -> HostCopy:
        """Waits only for the batch before, so the device always has one to go on with."""
        before, self._running = self._running, self._launch(*self._model.indices(batch))
        if before:
            before.read()
        return self._running

    def __call__(self, batch: Sequence[Tokens]) -> np.ndarray:
        return self.start(batch).read()

    def _launch(self, indices: np.ndarray, lengths: np.ndarray, graphed: bool = True) -> HostCopy:
        tokens = rounded_rows(indices.shape[1], _FEWEST_TOKENS)
        texts = max(tokens // _TOKENS_A_TEXT, power_of_two(len(lengths)))
        longest = max(SHORT_TOKENS, power_of_two(int(lengths.max())))
        padded = np.pad(lengths, (0, texts - len(lengths)))
        rows = np.pad(indices, ((0, 0), (0, tokens - indices.shape[1])))
        (values,) = upload(
            self._runtime, np.concatenate([*rows, starts_of(padded)], dtype=np.int32)
        )
        fixed, starts = self._fixed(values.shape).copy_(values).split([rows.size, texts + 1])

        def forward() -> torch.Tensor:
            packing = Packing(padded.tolist(), starts, longest)
            return self._model.forward(fixed.view(3, -1), packing)

        # Plain torch's attention follows the lengths on the host, which a graph would freeze.
        if not graphed or self._model.kernels.packed_attention.replaced:
            return HostCopy(forward()[: len(lengths)])
        return HostCopy(self._graphs.run((tokens, texts, longest), forward)[: len(lengths)])
