"""The packed model in a short list of shapes, so that a GPU replays each as one CUDA graph.

Texts lie end to end in rows of a fixed length, and a mask keeps each from seeing its neighbours.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advert_classifier.packed import PackedModel, split_heads
from advert_classifier.plan import SHORT_TOKENS
from advert_classifier.tokens import Tokens
from advert_classifier.weights import BertWeights
from shared.kernels.cuda_graph import CapturedBatches
from shared.kernels.operators import Heads
from shared.runtime.device import Runtime

GPU_TOKENS = 16_384  # in one replay
_MEDIUM_ROW = 512  # so that a paragraph does not pay for a model's limit of thousands


def place_in_rows(lengths: Sequence[int], width: int) -> np.ndarray:
    """Where each text starts, counted across rows. One that would straddle two starts the next."""
    starts, end = [], 0
    for length in lengths:
        start = end if end % width + length <= width else end + -end % width
        starts.append(start)
        end = start + length
    return np.array(starts, np.int64)


class _RowAttention:
    lengths = None

    def __init__(self, text_numbers: Tensor, dtype: torch.dtype) -> None:
        others = text_numbers[:, None, :, None] != text_numbers[:, None, None, :]
        self._mask = torch.zeros_like(others, dtype=dtype).masked_fill_(others, -torch.inf)

    def attend(self, heads: Heads, qkv: Tensor) -> Tensor:
        query, key, value = split_heads(qkv, heads.count)
        mixed = F.scaled_dot_product_attention(query, key, value, self._mask, scale=1.0)
        return mixed.transpose(1, 2).flatten(2)


class FixedRowsModel:
    def __init__(self, weights: BertWeights, runtime: Runtime, longest: int) -> None:
        self._model = PackedModel(weights, runtime, first_token_only=False)
        self._runtime = runtime
        blank = functools.partial(torch.zeros, dtype=torch.int64, device=runtime.device)
        self._replays = {
            width: CapturedBatches(self._forward, blank(GPU_TOKENS // width, 4, width), runtime)
            for width in sorted({min(SHORT_TOKENS, longest), min(_MEDIUM_ROW, longest), longest})
        }

    def _forward(self, rows: Tensor) -> Tensor:
        """From [rows, (id, position, type, text's number), width] to every token's logits."""
        attention = _RowAttention(rows[:, 3], self._runtime.dtype)
        return self._model.forward(rows.transpose(0, 1)[:3], attention)

    def __call__(self, batch: Sequence[Tokens]) -> np.ndarray:
        indices, lengths = self._model.indices(batch)
        width = next(width for width in self._replays if width >= lengths.max())
        starts = place_in_rows(lengths.tolist(), width)
        places = np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
        table = np.zeros((4, (places[-1] // width + 1) * width), np.int64)
        table[:3, places], table[3, places] = indices, np.arange(1, len(batch) + 1).repeat(lengths)
        rows = torch.from_numpy(table).view(4, -1, width).transpose(0, 1)
        logits = self._replays[width](rows.to(self._runtime.device))
        return logits.flatten(0, 1).cpu().numpy()[starts]
