"""Whisper's audio encoder."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.audio.decode import Samples
from shared.kernels.cuda_graph import compiled
from shared.kernels.linear import Linear, can_pack, make_linear, product
from shared.models.whisper.features import LogMel
from shared.models.whisper.layers import Layer, Norm, stream_dtype
from shared.models.whisper.weights import Pair, WeightReader
from shared.runtime.device import Runtime, use_threads


def _convolution(weights: Pair, runtime: Runtime) -> Linear:
    """As a linear layer over three frames side by side. It is small, so never 8-bit."""
    weight, bias = weights
    return make_linear(weight.mT.flatten(1), bias, replace(runtime, int8=False), "exact")


def _neighbours(x: Tensor, stride: int) -> Tensor:
    padded = F.pad(x, (0, 0, 1, 1))
    return torch.cat([padded[:, shift : shift + x.shape[1] : stride] for shift in range(3)], -1)


def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _attend(qkv: Tensor) -> Tensor:
    """[clips, positions, 3, heads, width] to [clips, positions, heads * width]."""
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    if qkv.is_cuda or not (_has_avx512() and can_pack(qkv.device, qkv.dtype)):
        mixed = F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
        return mixed.transpose(1, 2).flatten(2)
    # One head's scores stay in cache, and with AVX-512 oneDNN's products are twice as fast as
    # SDPA's. With AVX2 they are no faster, and SDPA's fused softmax wins.
    heads = (part.contiguous().flatten(0, 1) for part in (queries, keys, values.mT))
    outputs = [product(product(q, k).softmax(-1), v) for q, k, v in zip(*heads, strict=True)]
    return torch.stack(outputs).view(queries.shape).transpose(1, 2).flatten(2)


class Encoder:
    def __init__(self, reader: WeightReader, runtime: Runtime) -> None:
        config = reader.config
        width = config.width
        self._runtime = runtime
        self._heads = config.encoder.heads
        self._log_mel = LogMel(config.mel_bins, runtime.device)
        self._first = _convolution(reader.pair("encoder.conv1", width, config.mel_bins, 3), runtime)
        self._second = _convolution(reader.pair("encoder.conv2", width, width, 3), runtime)
        table = reader.tensors.take("encoder.embed_positions.weight", config.audio_positions, width)
        self._positions = table.to(runtime.device, stream_dtype(runtime), copy=True)
        self._layers = [Layer(one, runtime) for one in reader.layers("encoder", config.encoder)]
        self._norm = Norm(reader.norm("encoder.layer_norm"), runtime)
        self._compiled = compiled(self._forward, runtime)

    def __call__(self, clips: Sequence[Samples], positions: int) -> Tensor:
        """[clips, positions, width]. The window that the model was trained on has 1,500."""
        use_threads(self._runtime.threads)
        mels = [self._log_mel(torch.from_numpy(clip), 2 * positions) for clip in clips]
        features = torch.stack(mels).to(self._runtime.dtype)
        # Compiling for each new shape would stall requests. One whole window is the usual case,
        # is warmed at start-up, and gains the most, since launching kernels is much of its time.
        usual = len(clips) == 1 and positions == len(self._positions)
        return self._compiled(features) if usual else self._forward(features)

    def _forward(self, features: Tensor) -> Tensor:
        x = self._second(_neighbours(self._first(_neighbours(features, 1)), 2))
        x = x + self._positions[: x.shape[1]]
        for layer in self._layers:
            qkv = layer.qkv(layer.attention_norm(x)).unflatten(-1, (3, self._heads, -1))
            x += layer.attention_output(_attend(qkv))
            x += layer.feed_forward(x)
        return self._norm(x)
