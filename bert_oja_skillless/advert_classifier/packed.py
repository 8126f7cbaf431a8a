"""The torch back end: a batch's tokens lie end to end, with no padding."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advert_classifier.tokens import Tokens, joined
from advert_classifier.weights import BertWeights
from shared.kernels.linear import make_linear
from shared.kernels.operators import Heads
from shared.kernels.torch_operators import TorchOperators
from shared.models.encoder import EncoderLayer, Sequences, build_encoder_layer
from shared.models.layer import Layer
from shared.models.spec import LayerSpec, LayerWeights
from shared.runtime.device import Runtime

_MANY_TEXTS = 16  # of one length: enough to repay compiling oneDNN's kernels for their shape


class PackedTexts:
    """Where each text lies among a batch's rows, which are its tokens end to end."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.runs = [(len(list(run)), size) for size, run in itertools.groupby(lengths.tolist())]
        starts, columns = lengths.cumsum() - lengths, np.arange(lengths.max())
        real = columns < lengths[:, None]
        self._starts, self.lengths = torch.from_numpy(starts), torch.from_numpy(lengths)
        self.real = torch.from_numpy(real[:, None])  # [texts, 1, longest]
        self._padded_rows = torch.from_numpy(starts[:, None] + columns * real)

    def first_rows(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._starts)

    def pad(self, rows: Tensor) -> Tensor:
        """[texts, longest, width]. Padding repeats a text's first row."""
        return F.embedding(self._padded_rows, rows)

    def attend(self, heads: Heads, qkv: Tensor) -> Tensor:
        """One call for each run of equally long texts: the least arithmetic, for a CPU."""
        mixed = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
        sizes = [texts * length for texts, length in self.runs]
        for shape, run, out in zip(self.runs, qkv.split(sizes), mixed.split(sizes), strict=True):
            parts = split_heads(run.unflatten(0, shape), heads.count)
            if qkv.dtype == torch.bfloat16 and shape[0] >= _MANY_TEXTS:
                # On short texts, batched products are twice as fast as the fused kernel.
                query, key, value = parts.contiguous()
                result = (query @ key.mT).softmax(-1) @ value
            else:
                query, key, value = parts
                result = F.scaled_dot_product_attention(query, key, value, scale=1.0)
            out.view(*shape, heads.count, -1).copy_(result.transpose(1, 2))
        return mixed


def split_heads(qkv: Tensor, heads: int) -> Tensor:
    """[texts, length, 3 * width] as [3, texts, heads, length, head width], without a copy."""
    return qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)


class _FirstTokenLayer:
    """Only each text's first token reaches the head, so the last layer has one query a text.

    It needs no keys or values either: the key matrix is applied to that query, and the value
    matrix to the weighted sum of the rows.
    """

    def __init__(self, weights: LayerWeights, spec: LayerSpec, operators: TorchOperators) -> None:
        runtime, (matrices, biases) = operators.runtime, weights.qkv_proj
        assert biases is not None
        (query, key, value), (query_bias, _, value_bias) = matrices.chunk(3), biases.chunk(3)
        self._query, self._dtype = make_linear(query.clone(), query_bias, runtime), runtime.dtype
        self._key, self._value = (
            matrix.unflatten(0, (spec.heads, -1)).to(runtime.device, copy=True)
            for matrix in (key, value)
        )
        self._value_bias = value_bias.to(runtime.device)
        norm = operators.norm(spec.norm_of(weights.attention_norm))
        self._layer = Layer(
            weights, spec, operators, qkv_proj=lambda x: (normed := norm(x), normed)
        )

    def __call__(self, x: Tensor, texts: Sequences) -> Tensor:
        assert isinstance(texts, PackedTexts)

        def attend(heads: Heads, normed: Tensor) -> Tensor:
            first, rows = texts.first_rows(normed).to(self._dtype), texts.pad(normed)
            query = self._query(first).float().unflatten(1, (heads.count, -1))
            query = (query.transpose(0, 1) @ self._key).transpose(0, 1)  # [texts, heads, width]
            attention = torch.where(texts.real, query @ rows.mT, -torch.inf).softmax(-1)
            mixed = ((attention @ rows).transpose(0, 1) @ self._value.mT).transpose(0, 1)
            return (mixed.flatten(1) + self._value_bias).to(self._dtype)

        return self._layer(x, attend, keep=texts.first_rows)


def _positions(ids: np.ndarray, lengths: np.ndarray, pad: int | None) -> np.ndarray:
    counted = np.ones(len(ids), bool) if pad is None else ids != pad
    before = counted.cumsum() - counted
    within = before - before[lengths.cumsum() - lengths].repeat(lengths)
    return within if pad is None else np.where(counted, within + pad + 1, pad)


class PackedModel:
    def __init__(
        self, weights: BertWeights, runtime: Runtime, *, first_token_only: bool = True
    ) -> None:
        device = runtime.device
        self._position_pad = weights.position_pad
        tables = (weights.words, weights.positions, weights.types)
        self._tables = [table.to(device) for table in tables if table is not None]
        operators, spec = TorchOperators(runtime), weights.spec
        self._layers: list[EncoderLayer] = []
        for number, layer in enumerate(weights.layers(), 1):
            is_last = first_token_only and number == weights.depth
            build = _FirstTokenLayer if is_last else build_encoder_layer
            self._layers.append(build(layer, spec, operators))
        self._norm = operators.norm(spec.norm_of(weights.last_norm))
        self._pooler = [tensor.to(device) for tensor in weights.pooler]
        self._activation = getattr(torch, weights.head_activation)
        self._classifier = [tensor.to(device) for tensor in weights.classifier]

    def indices(self, batch: Sequence[Tokens]) -> tuple[np.ndarray, np.ndarray]:
        """Ids, positions and types [3, tokens], and each text's length."""
        ids, types, lengths = joined(batch)
        return np.stack([ids, _positions(ids, lengths, self._position_pad), types]), lengths

    def forward(self, indices: Tensor, texts: Sequences) -> Tensor:
        x = F.embedding(indices[0], self._tables[0])
        for index, table in zip(indices[1:], self._tables[1:], strict=False):
            x += F.embedding(index, table)
        for layer in self._layers:
            x = layer(x, texts)
        pooled = self._activation(F.linear(self._norm(x), *self._pooler))
        return F.linear(pooled, *self._classifier)

    def __call__(self, batch: Sequence[Tokens]) -> np.ndarray:
        indices, lengths = self.indices(batch)
        return self.forward(torch.from_numpy(indices), PackedTexts(lengths)).numpy()
