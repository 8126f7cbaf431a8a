"""Whisper's decoder in torch: for a GPU, for precisions other than 8-bit, and for alignment."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels.cuda_graph import capture
from shared.kernels.linear import make_linear
from shared.models.whisper.layers import Layer, Norm, stream_dtype
from shared.models.whisper.weights import CrossWeights, LayerWeights, WeightReader
from shared.runtime.arena import Step
from shared.runtime.device import Runtime, use_threads

Watcher = Callable[[int, Tensor, Tensor], None]  # a layer's number, cross queries and keys


class _DecoderLayer(Layer):
    def __init__(self, weights: LayerWeights, cross: CrossWeights, runtime: Runtime) -> None:
        super().__init__(weights, runtime)
        self.cross_norm = Norm(cross.norm, runtime)
        self.cross_query = make_linear(*cross.query, runtime)
        self.cross_output = make_linear(*cross.output, runtime)


class TorchDecoder:
    def __init__(self, reader: WeightReader, runtime: Runtime) -> None:
        runtime = replace(runtime, int8=False)  # one scale a row is too coarse for a decoder
        self.name = "torch"
        self.dtype = runtime.dtype
        self.fixed_shapes = runtime.on_gpu
        self._runtime = runtime
        self._heads = reader.config.decoder.heads
        self._tokens, self._positions = map(runtime.place, reader.embeddings())
        self._layers = [_DecoderLayer(*pair, runtime) for pair in reader.decoder_layers()]
        self._norm = Norm(reader.norm("decoder.layer_norm"), runtime)
        self._head = make_linear(reader.head(), None, runtime)

    def _forward(
        self, tokens: Tensor, places: Tensor, cache: Tensor, cross: Tensor, watch: Watcher | None
    ) -> Tensor:
        """Tokens and their places are [rows, count]. Gives each row's last logits."""
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        visible = torch.arange(cache.shape[3], device=tokens.device) <= places[:, None, :, None]
        x = self._tokens[tokens].to(stream_dtype(self._runtime)) + self._positions[places]
        for number, layer in enumerate(self._layers):
            keys, values = cache[2 * number], cache[2 * number + 1]
            q, k, v = (
                layer.qkv(layer.attention_norm(x)).unflatten(-1, (3, self._heads, -1)).unbind(2)
            )
            keys[rows, :, places], values[rows, :, places] = k, v
            mixed = F.scaled_dot_product_attention(
                q.transpose(1, 2), keys, values, visible, scale=1
            )
            x += layer.attention_output(mixed.transpose(1, 2).flatten(2))

            # A chunk's beams attend as one row of several queries, so they share its keys.
            keys, values = cross[2 * number], cross[2 * number + 1]
            q = layer.cross_query(layer.cross_norm(x))
            q = q.view(len(keys), -1, self._heads, keys.shape[-1]).transpose(1, 2)
            if watch is not None:
                watch(number, q, keys)
            mixed = F.scaled_dot_product_attention(q, keys, values, scale=1)
            x += layer.cross_output(mixed.transpose(1, 2).reshape(x.shape))
            x += layer.feed_forward(x)
        return self._head(self._norm(x[:, -1])).float()

    def read(
        self,
        tokens: Sequence[int],
        start: int,
        cache: Tensor,
        cross: Tensor,
        watch: Watcher | None = None,
    ) -> Tensor:
        use_threads(self._runtime.threads)
        end = start + len(tokens)
        ids, places = torch.tensor([[tokens], [range(start, end)]], device=cache.device)
        return self._forward(ids, places, cache[:, :, :, :end], cross, watch)[0]

    def store_cross(self, slot: Tensor, keys_and_values: Tensor) -> None:
        slot.copy_(keys_and_values)

    def stepper(self, cache: Tensor, cross: Tensor) -> Step:
        if self.fixed_shapes:
            return self._fixed_stepper(cache, cross)

        def step(tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
            ids, places = torch.tensor([tokens, positions])[..., None]
            return self._forward(ids, places, cache[:, :, :, : max(positions) + 1], cross, None)

        return step

    def _fixed_stepper(self, cache: Tensor, cross: Tensor) -> Step:
        """Every row and position takes part, so that the step can be one CUDA graph."""
        inputs = torch.zeros(2, cache.shape[1], 1, dtype=torch.int64, device=cache.device)
        replay: Callable[[], Tensor] | None = None

        def forward() -> Tensor:
            return self._forward(inputs[0], inputs[1], cache, cross, None)

        def step(tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
            nonlocal replay
            inputs[:, : len(tokens), 0] = torch.tensor([tokens, positions])
            # Captured on real inputs, as its trial runs write to the cache.
            replay = replay or capture(forward, self._runtime)
            return replay()[: len(tokens)]

        return step
