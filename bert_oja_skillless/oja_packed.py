"""The torch back end: a batch's tokens lie end to end, with no padding."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from oja_tokens import Tokens, joined
from oja_weights import Affine, Layer, Weights
from torch import Tensor

from shared.runtime.device import Runtime
from shared.runtime.linear import make_linear


class Layout:
    """Where each text lies among the rows, and attention within each text."""

    def __init__(self, lengths: np.ndarray, heads: int, device: torch.device) -> None:
        self._heads = heads
        self._runs = [(len(list(run)), size) for size, run in itertools.groupby(lengths.tolist())]
        starts, columns = lengths.cumsum() - lengths, np.arange(lengths.max())
        real = columns < lengths[:, None]
        self.starts = torch.from_numpy(starts).to(device)
        self._mask = torch.from_numpy(real[:, None, None]).to(device)
        self._padded_rows = torch.from_numpy((starts[:, None] + columns * real).ravel()).to(device)
        self._real_rows = torch.from_numpy(np.flatnonzero(real)).to(device)

    def _by_head(self, rows: Tensor, texts: int, parts: int) -> Tensor:
        """[parts, texts, heads, length, head width], without a copy."""
        shape = (texts, len(rows) // texts, parts, self._heads, -1)
        return rows.view(shape).permute(2, 0, 3, 1, 4)

    def _pad(self, rows: Tensor, parts: int) -> Tensor:
        return self._by_head(rows.index_select(0, self._padded_rows), len(self.starts), parts)

    def attend_by_length(self, qkv: Tensor) -> Tensor:
        """One call for each run of equally long texts: the least arithmetic, for a CPU."""
        runs = qkv.split([texts * length for texts, length in self._runs])
        mixed = [
            _rows(F.scaled_dot_product_attention(*self._by_head(run, texts, 3)))
            for run, (texts, _) in zip(runs, self._runs, strict=True)
        ]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)

    def attend_padded(self, qkv: Tensor) -> Tensor:
        """One call, padded for attention alone: the fewest launches, for a GPU."""
        query, key, value = self._pad(qkv, 3)
        mixed = F.scaled_dot_product_attention(query, key, value, self._mask)
        return _rows(mixed).index_select(0, self._real_rows)

    def attend_from_first(self, queries: Tensor, keys_values: Tensor) -> Tensor:
        (query,) = self._by_head(queries, len(queries), 1)
        key, value = self._pad(keys_values, 2)
        return _rows(F.scaled_dot_product_attention(query, key, value, self._mask))


def _rows(by_head: Tensor) -> Tensor:
    return by_head.transpose(1, 2).flatten(2).flatten(0, 1)


class _Norm:
    def __init__(self, tensors: Affine, epsilon: float, device: torch.device) -> None:
        self._weight, self._bias = (tensor.to(device) for tensor in tensors)
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self._weight, self._bias, self._epsilon)


class _Block:
    """Products run at the runtime's precision. The residual stream stays in float32."""

    def __init__(self, layer: Layer, epsilon: float, runtime: Runtime, last: bool) -> None:
        self._dtype = runtime.dtype
        self._attend = Layout.attend_padded if runtime.on_gpu else Layout.attend_by_length
        weight, bias = layer.qkv
        # Only each text's first token reaches the head, so the last layer needs no other query.
        apart = len(weight) // 3 if last else 0
        self._query = make_linear(weight[:apart], bias[:apart], runtime) if last else None
        self._project = make_linear(weight[apart:], bias[apart:], runtime)
        self._out = make_linear(*layer.attention_out, runtime)
        self._up = make_linear(*layer.up, runtime, gelu="exact")
        self._down = make_linear(*layer.down, runtime)
        self._attention_norm = _Norm(layer.attention_norm, epsilon, runtime.device)
        self._norm = _Norm(layer.norm, epsilon, runtime.device)

    def __call__(self, x: Tensor, layout: Layout) -> Tensor:
        projected = self._project(x.to(self._dtype))
        if self._query is None:
            mixed = self._attend(layout, projected)
        else:
            x = x.index_select(0, layout.starts)
            mixed = layout.attend_from_first(self._query(x.to(self._dtype)), projected)
        x = self._attention_norm(x.add_(self._out(mixed)))
        return self._norm(x.add_(self._down(self._up(x.to(self._dtype)))))


def _positions(ids: np.ndarray, lengths: np.ndarray, pad: int | None) -> np.ndarray:
    counted = np.ones(len(ids), bool) if pad is None else ids != pad
    before = counted.cumsum() - counted
    within = before - before[lengths.cumsum() - lengths].repeat(lengths)
    return within if pad is None else np.where(counted, within + pad + 1, pad)


class PackedModel:
    def __init__(self, weights: Weights, runtime: Runtime) -> None:
        device = self._device = runtime.device
        self._heads, self._position_pad = weights.heads, weights.position_pad
        tables = (weights.words, weights.positions, weights.types)
        self._tables = [table.to(device) for table in tables if table is not None]
        self._norm = _Norm(weights.embedding_norm, weights.epsilon, device)
        self._blocks = [
            _Block(layer, weights.epsilon, runtime, last=number == weights.depth)
            for number, layer in enumerate(weights.layers(), 1)
        ]
        self._pooler = [tensor.to(device) for tensor in weights.pooler]
        self._activation = getattr(torch, weights.head_activation)
        self._classifier = [tensor.to(device) for tensor in weights.classifier]

    def __call__(self, batch: Sequence[Tokens]) -> np.ndarray:
        ids, types, lengths = joined(batch)
        positions = _positions(ids, lengths, self._position_pad)
        indices = torch.from_numpy(np.stack([ids, positions, types])).to(self._device)
        x = F.embedding(indices[0], self._tables[0])
        for index, table in zip(indices[1:], self._tables[1:], strict=False):
            x += F.embedding(index, table)
        x = self._norm(x)
        layout = Layout(lengths, self._heads, self._device)
        for block in self._blocks:
            x = block(x, layout)
        pooled = self._activation(F.linear(x, *self._pooler))
        return F.linear(pooled, *self._classifier).cpu().numpy()
