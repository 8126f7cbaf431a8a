"""Whisper's audio encoder."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.kernels.cuda_graph import fast_encoder
from shared.kernels.linear import Linear, can_pack, make_linear, product
from shared.kernels.operators import Heads
from shared.kernels.torch_operators import Residual, TorchOperators
from shared.kernels.transfer import upload
from shared.models.encoder import build_encoder_layer
from shared.models.spec import Biased, LayerSpec
from shared.models.whisper.features import LogMel
from shared.models.whisper.weights import WhisperWeights
from shared.runtime.device import Runtime, has_amx
from shared.runtime.work import Work


def _convolution(weights: Biased, runtime: Runtime) -> Linear:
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


class _Windows:
    """Clips of one length, each a sequence."""

    lengths = None

    def attend(self, heads: Heads, qkv: Tensor) -> Tensor:
        queries, keys, values = qkv.unflatten(-1, (3, heads.count, -1)).permute(2, 0, 3, 1, 4)
        if qkv.is_cuda or not (_products_beat_sdpa() and can_pack(qkv.device, qkv.dtype)):
            mixed = F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
            return mixed.transpose(1, 2).flatten(2)
        # One head at a time, so that its scores stay in the processor's cache.
        parts = (part.contiguous().flatten(0, 1) for part in (queries, keys, values.mT))
        outputs = [product(product(q, k).softmax(-1), v) for q, k, v in zip(*parts, strict=True)]
        return torch.stack(outputs).view(queries.shape).transpose(1, 2).flatten(2)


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
        operators = TorchOperators(runtime, fuses=not runtime.settings.compile)
        self._positions = table.to(runtime.device, copy=True)
        heads = config.encoder.heads
        spec = LayerSpec(width, heads, heads, width // heads, scaled_queries=True)
        layers = weights.stack("encoder", config.encoder)
        self._layers = [build_encoder_layer(layer, spec, operators) for layer in layers]
        self._norm = operators.norm(spec.norm_of(weights.norm("encoder.layer_norm")))
        self._silence = runtime.place(torch.zeros(2 * config.audio_positions, config.mel_bins))
        self._at_once = fast_encoder(self._forward, self._silence, runtime)

    def warm_up(self) -> Tensor:
        """A stand-in for one clip's output. One layer prepares the kernels that all of them use."""
        self._log_mel(torch.zeros(SAMPLE_RATE, device=self.runtime.device), len(self._silence))
        return self._forward(self._silence, layers=1)

    def __call__(self, clips: Sequence[Samples], windows: Iterable[int]) -> Work[list[Tensor]]:
        """[positions, width] for each clip. The window that the model was trained on has 1,500."""
        encoded = []
        for samples, positions in zip(upload(self.runtime, *clips), windows, strict=True):
            features = self._log_mel(samples, 2 * positions).to(self.runtime.dtype)
            if self.runtime.host_bound:
                encoded.append(self._at_once(features))
                yield positions
            else:
                encoded.append((yield from self._layer_by_layer(features)))
        return encoded

    def _embed(self, features: Tensor) -> Residual:
        frames = self._second(_neighbours(self._first(_neighbours(features[None], 1)), 2))
        return Residual(frames + self._positions[: frames.shape[1]])

    def _layer_by_layer(self, features: Tensor) -> Work[Tensor]:
        x = self._embed(features)
        for layer in self._layers:
            x = layer(x, _Windows())
            yield x.rows.shape[1] / len(self._layers)
        return self._norm(x)[1][0]

    def _forward(self, features: Tensor, layers: int | None = None) -> Tensor:
        """With no generator, which torch.compile may not follow."""
        x = self._embed(features)
        for layer in self._layers[:layers]:
            x = layer(x, _Windows())
        return self._norm(x)[1][0]
