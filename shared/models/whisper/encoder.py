"""Whisper's audio encoder."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.kernels.cuda_graph import fast_encoder
from shared.kernels.linear import Linear, can_pack, make_linear, product
from shared.kernels.native.encoder import EncoderLayer
from shared.kernels.native.library import has_kernels
from shared.models.spec import Affine, LayerWeights
from shared.models.whisper.features import LogMel
from shared.models.whisper.weights import Pair, WhisperWeights
from shared.runtime.device import Runtime, has_amx
from shared.runtime.work import Work

_EPSILON = 1e-5


def _convolution(weights: Pair, runtime: Runtime) -> Linear:
    """As a linear layer over three frames side by side."""
    weight, bias = weights
    return make_linear(weight.mT.flatten(1), bias, runtime, "exact")


def _neighbours(x: Tensor, stride: int) -> Tensor:
    padded = F.pad(x, (0, 0, 1, 1))
    return padded.flatten(1).unfold(1, 3 * x.shape[2], stride * x.shape[2])


def _products_beat_sdpa() -> bool:
    """With AVX-512 on AMD, oneDNN's products are twice as fast as SDPA's.

    With AVX2 they are no faster, and with Intel's AMX slower, so SDPA's fused softmax wins.
    """
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and not has_amx()


def _attend(qkv: Tensor) -> Tensor:
    """[clips, positions, 3, heads, width] to [clips, positions, heads * width]."""
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    if qkv.is_cuda or not (_products_beat_sdpa() and can_pack(qkv.device, qkv.dtype)):
        mixed = F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
        return mixed.transpose(1, 2).flatten(2)
    # One head at a time, so that its scores stay in the processor's cache.
    heads = (part.contiguous().flatten(0, 1) for part in (queries, keys, values.mT))
    outputs = [product(product(q, k).softmax(-1), v) for q, k, v in zip(*heads, strict=True)]
    return torch.stack(outputs).view(queries.shape).transpose(1, 2).flatten(2)


def _stream_dtype(runtime: Runtime) -> torch.dtype:
    """The residual stream stays in float32 on a CPU, where that costs little."""
    return runtime.dtype if runtime.on_gpu else torch.float32


def _layer_norm(weights: Affine, runtime: Runtime) -> Linear:
    """From the residual stream to the linear layers' precision."""
    gain, bias = (w.to(runtime.device, _stream_dtype(runtime)) for w in weights if w is not None)
    return lambda x: F.layer_norm(x, gain.shape, gain, bias).to(runtime.dtype)


class _Layer:
    def __init__(self, weights: LayerWeights, heads: int, runtime: Runtime) -> None:
        self._heads = heads
        self._attention_norm = _layer_norm(weights.attention_norm, runtime)
        self._qkv_proj = make_linear(*weights.qkv_proj, runtime)
        self._o_proj = make_linear(*weights.o_proj, runtime)
        self._mlp_norm = _layer_norm(weights.mlp_norm, runtime)
        self._up_proj = make_linear(*weights.up_proj, runtime, "exact")
        self._down_proj = make_linear(*weights.down_proj, runtime)

    def add_to(self, x: Tensor) -> None:
        qkv = self._qkv_proj(self._attention_norm(x)).unflatten(-1, (3, self._heads, -1))
        x += self._o_proj(_attend(qkv))
        x += self._down_proj(self._up_proj(self._mlp_norm(x)))


def _layer(weights: LayerWeights, heads: int, runtime: Runtime) -> _Layer | EncoderLayer:
    if not (runtime.int8 and has_kernels(runtime)):
        return _Layer(weights, heads, runtime)
    linears = weights.qkv_proj, weights.o_proj, weights.up_proj, weights.down_proj
    return EncoderLayer(linears, (weights.attention_norm, weights.mlp_norm), heads, _EPSILON)


class Encoder:
    def __init__(self, weights: WhisperWeights, runtime: Runtime) -> None:
        config = weights.config
        width = config.width
        self.runtime = runtime = runtime.for_encoders
        self._log_mel = LogMel(config.mel_bins, runtime.device)
        self._first = _convolution(
            weights.pair("encoder.conv1", width, config.mel_bins, 3), runtime
        )
        self._second = _convolution(weights.pair("encoder.conv2", width, width, 3), runtime)
        table = weights.tensors.take(
            "encoder.embed_positions.weight", config.audio_positions, width
        )
        self._positions = table.to(runtime.device, _stream_dtype(runtime), copy=True)
        layers = weights.stack("encoder", config.encoder)
        self._layers = [_layer(layer, config.encoder.heads, runtime) for layer in layers]
        self._norm = _layer_norm(weights.norm("encoder.layer_norm"), runtime)
        self._silence = runtime.place(torch.zeros(2 * config.audio_positions, config.mel_bins))
        self._whole_windows = fast_encoder(self._forward, self._silence, runtime)

    def warm_up(self) -> Tensor:
        """A stand-in for one clip's output. One layer prepares the kernels that all of them use."""
        self._log_mel(torch.zeros(SAMPLE_RATE), len(self._silence))
        x = self._embed(self._silence[None])
        self._layers[0].add_to(x)
        return self._norm(x)[0]

    def __call__(self, clips: Sequence[Samples], positions: int) -> Work[Tensor]:
        """[clips, positions, width]. The window that the model was trained on has 1,500."""
        mels = [self._log_mel(torch.from_numpy(clip), 2 * positions) for clip in clips]
        features = torch.stack(mels).to(self.runtime.dtype)
        if self.runtime.host_bound and positions == len(self._positions):
            encoded = self._whole_windows(features)
            yield len(clips) * positions
            return encoded
        x = self._embed(features)
        for layer in self._layers:
            layer.add_to(x)
            yield len(clips) * positions / len(self._layers)
        return self._norm(x)

    def _embed(self, features: Tensor) -> Tensor:
        x = self._second(_neighbours(self._first(_neighbours(features, 1)), 2))
        return x + self._positions[: x.shape[1]]

    def _forward(self, features: Tensor) -> Tensor:
        x = self._embed(features)
        for layer in self._layers:
            layer.add_to(x)
        return self._norm(x)
