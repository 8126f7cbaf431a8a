"""The parts that Whisper's encoder and torch decoder share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels.linear import make_linear
from shared.models.whisper.weights import LayerWeights, Pair
from shared.runtime.device import Runtime


def stream_dtype(runtime: Runtime) -> torch.dtype:
    """The residual stream stays in float32 on a CPU, where that costs little."""
    return runtime.dtype if runtime.on_gpu else torch.float32


class Norm:
    """From the residual stream to the linear layers' precision."""

    def __init__(self, weights: Pair, runtime: Runtime) -> None:
        self._gain, self._bias = (w.to(runtime.device, stream_dtype(runtime)) for w in weights)
        self._dtype = runtime.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._gain.shape, self._gain, self._bias).to(self._dtype)


class Layer:
    def __init__(self, weights: LayerWeights, runtime: Runtime) -> None:
        self.attention_norm = Norm(weights.attention_norm, runtime)
        self.qkv = make_linear(*weights.qkv, runtime)
        self.attention_output = make_linear(*weights.attention_output, runtime)
        self._feed_norm = Norm(weights.feed_norm, runtime)
        self._expand = make_linear(*weights.expand, runtime, "exact")
        self._contract = make_linear(*weights.contract, runtime)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._contract(self._expand(self._feed_norm(x)))
