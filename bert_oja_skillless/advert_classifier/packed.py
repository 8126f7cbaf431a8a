"""The torch back end: a batch's tokens lie end to end, with no padding."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advert_classifier.families import EncoderWeights
from advert_classifier.tokens import Tokens, joined
from advert_classifier.weights import Head
from shared.kernels.calibrated import CalibratedOperators
from shared.kernels.linear import PlainLinear, make_linear
from shared.kernels.operators import Affine, Heads, Packing, starts_of
from shared.kernels.reference import split_qkv
from shared.kernels.torch_operators import Residual, TorchOperators
from shared.models.encoder import EncoderLayer, Sequences, build_encoder_layer
from shared.models.layer import Layer
from shared.models.spec import LayerSpec, LayerWeights
from shared.runtime.device import Runtime


class PackedTexts:
    """Where each text lies among a batch's rows. A GPU's batch may end in empty ones.

    `rotary` has each row's rotation, by the window of the layers that apply it.
    """

    def __init__(self, packing: Packing, kernels: Any, rotary: dict[int | None, Tensor]) -> None:
        self._packing, self._kernels, self._rotary = packing, kernels, rotary
        starts = packing.starts
        self.lengths = starts.diff().long()
        self.first_rows = torch.where(self.lengths > 0, starts[:-1], 0)

    def attend(self, heads: Heads, qkv: Tensor) -> Tensor:
        parts = split_qkv(heads, qkv, self._rotary.get(heads.window))
        return self._kernels.packed_attention(heads, *parts, (self._packing, self._packing), False)

    def first_tokens(self, x: Residual) -> Residual:
        return x.select(self.first_rows)

    def means(self, rows: Tensor) -> Tensor:
        """Of each text's rows. Unlike `index_add`, this sums in a fixed order on a GPU."""
        starts = self._packing.starts
        every_row = torch.arange(len(rows), dtype=starts.dtype, device=rows.device)
        return F.embedding_bag(every_row, rows, starts)[:-1]  # the last has the rows of no text


def _last_layer(weights: LayerWeights, spec: LayerSpec, operators: TorchOperators) -> EncoderLayer:
    """Only each text's first token reaches the head, so only it goes on past the attention."""
    if not (operators.runtime.host_bound or weights.rotary):
        return _FirstTokenLayer(weights, spec, operators)
    layer = Layer(weights, spec, operators)

    def run(x: Residual, texts: Sequences) -> Residual:
        assert isinstance(texts, PackedTexts)
        rows = texts.first_rows
        return layer(x, lambda *given: texts.attend(*given)[rows], keep=texts.first_tokens)

    return run


class _FirstTokenLayer:
    """A CPU's last layer, which has one query a text, and without rotary needs no keys or values.

    The key matrix is applied to that query, and the value matrix to the weighted sum of the rows.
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
        norm = operators.norm(spec.norm_of(weights.attention_norm), torch.float32)

        def only_norm(x: Residual) -> tuple[Residual, Tensor]:
            rows, normed = norm(x)
            return Residual(rows), normed

        self._layer = Layer(weights, spec, operators, qkv_proj=only_norm)

    def __call__(self, x: Residual, texts: Sequences) -> Residual:
        assert isinstance(texts, PackedTexts)
        columns = torch.arange(int(texts.lengths.max()))
        real = columns < texts.lengths[:, None]

        def attend(heads: Heads, normed: Tensor) -> Tensor:
            # [texts, longest, width]. Padding repeats a text's first row.
            rows = F.embedding(texts.first_rows[:, None] + columns * real, normed)
            first = rows[:, 0].to(self._dtype)
            query = self._query(first).float().unflatten(1, (heads.count, -1))
            query = (query.transpose(0, 1) @ self._key).transpose(0, 1)  # [texts, heads, width]
            attention = torch.where(real[:, None], query @ rows.mT, -torch.inf).softmax(-1)
            mixed = ((attention @ rows).transpose(0, 1) @ self._value.mT).transpose(0, 1)
            return (mixed.flatten(1) + self._value_bias).to(self._dtype)

        return self._layer(x, attend, keep=texts.first_tokens)


def _positions(ids: np.ndarray, lengths: np.ndarray, pad: int | None) -> np.ndarray:
    counted = np.ones(len(ids), bool) if pad is None else ids != pad
    before = counted.cumsum() - counted
    within = before - before[lengths.cumsum() - lengths].repeat(lengths)
    return within if pad is None else np.where(counted, within + pad + 1, pad)


def _build_head(head: Head, epsilon: float, device: torch.device) -> Callable[[Tensor], Tensor]:
    """From one row for each text to its logits, in float32."""

    def placed(affine: Affine) -> Affine:
        return affine[0].to(device), None if affine[1] is None else affine[1].to(device)

    dense, classifier = PlainLinear(*placed(head.dense)), PlainLinear(*placed(head.classifier))
    activation, norm = getattr(F, head.activation), head.norm and placed(head.norm)

    def logits(pooled: Tensor) -> Tensor:
        x = activation(dense(pooled))
        return classifier(F.layer_norm(x, x.shape[-1:], *norm, epsilon) if norm else x)

    return logits


class PackedModel:
    """With `calibration`, the products are in 8 bits, balanced for what those texts give them."""

    def __init__(
        self, weights: EncoderWeights, runtime: Runtime, calibration: Sequence[Tokens] = ()
    ) -> None:
        device = runtime.device
        self._position_pad = weights.position_pad
        tables = (weights.words, weights.positions, weights.types)
        self._tables = [table.to(device) for table in tables if table is not None]
        self._rotary = {
            window: torch.polar(torch.ones_like(angles), angles)[:, None].to(device)
            for window, angles in weights.rotary_angles().items()
        }
        self._takes_mean = weights.head.pooling == "mean"
        operators = (CalibratedOperators if calibration else TorchOperators)(runtime)
        self.kernels, spec = operators.kernels, weights.spec
        sample = self._embed(*self._pack(calibration)) if calibration else None
        self._layers: list[EncoderLayer] = []
        for number, layer in enumerate(weights.layers(), 1):
            pruned = number == weights.depth and not self._takes_mean
            build = _last_layer if pruned else build_encoder_layer
            self._layers.append(build(layer, spec, operators))
            if sample:  # at once, so that only one layer's float32 weights are held
                sample = self._layers[-1](*sample), sample[1]
        self._norm = operators.norm(spec.norm_of(weights.last_norm), torch.float32)
        self._head = _build_head(weights.head, spec.epsilon, device)

    def indices(self, batch: Sequence[Tokens]) -> tuple[np.ndarray, np.ndarray]:
        """Ids, positions and types [3, tokens], and each text's length."""
        ids, types, lengths = joined(batch)
        return np.stack([ids, _positions(ids, lengths, self._position_pad), types]), lengths

    def _pack(self, batch: Sequence[Tokens]) -> tuple[Tensor, Packing]:
        indices, lengths = self.indices(batch)
        packing = Packing(lengths.tolist(), torch.from_numpy(starts_of(lengths)), lengths.max())
        return torch.from_numpy(indices), packing

    def _embed(self, indices: Tensor, packing: Packing) -> tuple[Residual, PackedTexts]:
        x = F.embedding(indices[0], self._tables[0])
        for index, table in zip(indices[1:], self._tables[1:], strict=False):
            x += F.embedding(index, table)
        rotary = {window: table[indices[1]] for window, table in self._rotary.items()}
        return Residual(x), PackedTexts(packing, self.kernels, rotary)

    def forward(self, indices: Tensor, packing: Packing) -> Tensor:
        stream, texts = self._embed(indices, packing)
        for layer in self._layers:
            stream = layer(stream, texts)
        _, rows = self._norm(stream)
        return self._head(texts.means(rows) if self._takes_mean else rows)

    def __call__(self, batch: Sequence[Tokens]) -> np.ndarray:
        return self.forward(*self._pack(batch)).numpy()
