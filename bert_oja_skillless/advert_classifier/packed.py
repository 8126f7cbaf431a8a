"""The torch back end: a batch's tokens lie end to end, with no padding."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advert_classifier.tokens import Tokens, joined
from advert_classifier.weights import Affine, Layer, Weights
from shared.kernels.linear import make_linear
from shared.kernels.native.encoder import EncoderLayer
from shared.kernels.native.library import has_kernels
from shared.runtime.device import Runtime

_MANY_TEXTS = 16  # of one length, which repay the kernels that oneDNN compiles for their shape


class Attention(Protocol):
    """Knows which tokens belong to one text."""

    def attend(self, qkv: Tensor, heads: int) -> Tensor: ...


class Layout:
    """Where each text lies among the rows."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.runs = [(len(list(run)), size) for size, run in itertools.groupby(lengths.tolist())]
        starts, columns = lengths.cumsum() - lengths, np.arange(lengths.max())
        real = columns < lengths[:, None]
        self.starts, self.lengths = torch.from_numpy(starts), torch.from_numpy(lengths)
        self.real = torch.from_numpy(real[:, None])  # [texts, 1, longest]
        self._padded_rows = torch.from_numpy(starts[:, None] + columns * real)

    def pad(self, rows: Tensor) -> Tensor:
        """[texts, longest, width]. Padding repeats a text's first row."""
        return F.embedding(self._padded_rows, rows)

    def attend(self, qkv: Tensor, heads: int) -> Tensor:
        """One call for each run of equally long texts: the least arithmetic, for a CPU."""
        mixed = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
        sizes = [texts * length for texts, length in self.runs]
        for shape, run, out in zip(self.runs, qkv.split(sizes), mixed.split(sizes), strict=True):
            parts = split_heads(run.unflatten(0, shape), heads)
            if qkv.dtype == torch.bfloat16 and shape[0] >= _MANY_TEXTS:
                # On short texts, batched products are twice as fast as the fused kernel.
                query, key, value = parts.contiguous()
                result = (query @ key.mT).softmax(-1) @ value
            else:
                query, key, value = parts
                result = F.scaled_dot_product_attention(query, key, value, scale=1.0)
            out.view(*shape, heads, -1).copy_(result.transpose(1, 2))
        return mixed


def split_heads(qkv: Tensor, heads: int) -> Tensor:
    """[texts, length, 3 * width] as [3, texts, heads, length, head width], without a copy."""
    return qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)


def _scaled_qkv(qkv: Affine, heads: int) -> list[Affine]:
    """The three apart, with attention's scale folded into the query."""
    query, key, value = map(Affine, qkv.weight.chunk(3), qkv.bias.chunk(3))
    scale = (len(query.bias) // heads) ** -0.5
    # A key's bias adds the same to all of a query's scores, which only costs them precision.
    unbiased = Affine(key.weight, torch.zeros_like(key.bias))
    return [Affine(query.weight * scale, query.bias * scale), unbiased, value]


class _Attention:
    def __init__(self, qkv: Affine, heads: int, runtime: Runtime) -> None:
        self._heads, self._dtype = heads, runtime.dtype
        self._project = make_linear(*Affine.stacked(_scaled_qkv(qkv, heads)), runtime)

    def __call__(self, x: Tensor, layout: Attention) -> tuple[Tensor, Tensor]:
        """The rows that go on, and what each of them attended to."""
        return x, layout.attend(self._project(x.to(self._dtype)), self._heads)


class _FirstTokenAttention:
    """Only each text's first token reaches the head, so the last layer has one query a text.

    It needs no keys or values either: the key matrix is applied to that query, and the value
    matrix to the weighted sum of the rows.
    """

    def __init__(self, qkv: Affine, heads: int, runtime: Runtime) -> None:
        self._dtype = runtime.dtype
        query, key, value = _scaled_qkv(qkv, heads)
        self._query = make_linear(*query, runtime)
        self._key = key.weight.unflatten(0, (heads, -1)).to(runtime.device, copy=True)
        self._value = value.weight.unflatten(0, (heads, -1)).to(runtime.device, copy=True)
        self._value_bias = value.bias.to(runtime.device)

    def __call__(self, x: Tensor, layout: Attention) -> tuple[Tensor, Tensor]:
        assert isinstance(layout, Layout)
        first, rows = x.index_select(0, layout.starts), layout.pad(x)
        query = self._query(first.to(self._dtype)).float().unflatten(1, (len(self._key), -1))
        sought = (query.transpose(0, 1) @ self._key).transpose(0, 1)  # [texts, heads, width]
        shares = torch.where(layout.real, sought @ rows.mT, -torch.inf).softmax(-1)
        mixed = ((shares @ rows).transpose(0, 1) @ self._value.mT).transpose(0, 1)
        return first, (mixed.flatten(1) + self._value_bias).to(self._dtype)


class _Norm:
    def __init__(self, tensors: Affine, epsilon: float, device: torch.device) -> None:
        self._weight, self._bias = (tensor.to(device) for tensor in tensors)
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self._weight, self._bias, self._epsilon)


class _Block:
    """Products run at the runtime's precision. The residual stream stays in float32."""

    def __init__(self, layer: Layer, weights: Weights, runtime: Runtime, last: bool) -> None:
        self._dtype = runtime.dtype
        kind = _FirstTokenAttention if last else _Attention
        self._attention = kind(layer.qkv, weights.heads, runtime)
        self._out = make_linear(*layer.attention_out, runtime)
        self._up = make_linear(*layer.up, runtime, gelu="exact")
        self._down = make_linear(*layer.down, runtime)
        self._attention_norm = _Norm(layer.attention_norm, weights.epsilon, runtime.device)
        self._norm = _Norm(layer.norm, weights.epsilon, runtime.device)

    def __call__(self, x: Tensor, layout: Attention) -> Tensor:
        x, mixed = self._attention(x, layout)
        x = self._attention_norm(x.add_(self._out(mixed)))
        return self._norm(x.add_(self._down(self._up(x.to(self._dtype)))))


class _NativeBlock:
    """On the 8-bit kernels. It applies the norm before it, and leaves its own last one undone."""

    def __init__(self, layer: Layer, norm_before: Affine, weights: Weights) -> None:
        qkv = Affine.stacked(_scaled_qkv(layer.qkv, weights.heads))
        linears, norms = (
            (qkv, layer.attention_out, layer.up, layer.down),
            (norm_before, layer.attention_norm),
        )
        self._layer = EncoderLayer(linears, norms, weights.heads, weights.epsilon, post_norm=True)

    def __call__(self, x: Tensor, layout: Attention) -> Tensor:
        assert isinstance(layout, Layout)
        self._layer.add_to(x, layout.lengths)
        return x


def _positions(ids: np.ndarray, lengths: np.ndarray, pad: int | None) -> np.ndarray:
    counted = np.ones(len(ids), bool) if pad is None else ids != pad
    before = counted.cumsum() - counted
    within = before - before[lengths.cumsum() - lengths].repeat(lengths)
    return within if pad is None else np.where(counted, within + pad + 1, pad)


class PackedModel:
    def __init__(
        self, weights: Weights, runtime: Runtime, *, first_token_only: bool = True
    ) -> None:
        device = runtime.device
        self._position_pad = weights.position_pad
        tables = (weights.words, weights.positions, weights.types)
        self._tables = [table.to(device) for table in tables if table is not None]
        self._native_blocks, self._blocks, norm = [], [], weights.embedding_norm
        for number, layer in enumerate(weights.layers(), 1):
            last = first_token_only and number == weights.depth
            if runtime.int8 and not last and has_kernels(runtime):
                self._native_blocks.append(_NativeBlock(layer, norm, weights))
                norm = layer.norm
            else:
                self._blocks.append(_Block(layer, weights, runtime, last))
        self._norm = _Norm(norm, weights.epsilon, device)
        self._pooler = [tensor.to(device) for tensor in weights.pooler]
        self._activation = getattr(torch, weights.head_activation)
        self._classifier = [tensor.to(device) for tensor in weights.classifier]

    def indices(self, batch: Sequence[Tokens]) -> tuple[np.ndarray, np.ndarray]:
        """Ids, positions and types [3, tokens], and each text's length."""
        ids, types, lengths = joined(batch)
        return np.stack([ids, _positions(ids, lengths, self._position_pad), types]), lengths

    def forward(self, indices: Tensor, layout: Attention) -> Tensor:
        x = F.embedding(indices[0], self._tables[0])
        for index, table in zip(indices[1:], self._tables[1:], strict=False):
            x += F.embedding(index, table)
        for native in self._native_blocks:
            x = native(x, layout)
        x = self._norm(x)
        for block in self._blocks:
            x = block(x, layout)
        return F.linear(self._activation(F.linear(x, *self._pooler)), *self._classifier)

    def __call__(self, batch: Sequence[Tokens]) -> np.ndarray:
        indices, lengths = self.indices(batch)
        return self.forward(torch.from_numpy(indices), Layout(lengths)).numpy()
