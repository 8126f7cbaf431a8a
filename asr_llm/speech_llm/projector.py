"""The trained part: from the encoder's frames to the language model's embeddings."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.checkpoints.tensors import Tensors
from shared.errors import StartupError
from shared.kernels.linear import Linear, make_linear
from shared.runtime.device import Runtime
from speech_llm.config import ASRConfig, ProjectorLayout

_PREFIX = "projector."
_EPSILON = 1e-6
_PARTS: dict[ProjectorLayout, set[str]] = {
    "swiglu": {"ln_pre", "proj.w1", "proj.w2", "proj.w3", "ln_post"},
    "mlp": {"linear_1", "norm", "linear_2", "norm_2"},
}
# The start of a tensor's name, and the unsupported kind of projector that has it.
_OTHER_KINDS = {
    "qformer": "qformer",
    "downsampler": "mosa",
    **dict.fromkeys(("router", "experts", "shared_expert", "moe"), "moe"),
    "input_proj": "residual",
    "proj1": "two-stage swiglu",
    "downsample": "mlp with a convolution",
    "linear_1.bias": "mlp with biases",
    **dict.fromkeys(("mlp.0", "gate_proj", "proj.weight"), "early"),
}


def identify_layout(tensors: Tensors) -> ProjectorLayout:
    """A layout that only lacks a tensor is recognised, so that loading can name the tensor."""
    names = {name.removeprefix(_PREFIX) for name in tensors.names if name.startswith(_PREFIX)}
    if not names:
        raise StartupError(f"{tensors.origin} has no tensors named {_PREFIX}*")
    parts = {name.removesuffix(".weight") for name in names}
    kinds = [
        kind for start, kind in _OTHER_KINDS.items() if any(n.startswith(start) for n in names)
    ]
    if parts == {"proj.w1", "proj.w2", "proj.w3"}:
        kinds = ["swiglu without norms"]
    for layout, known in _PARTS.items():
        if parts <= known and not kinds:
            return layout
    listed = ", ".join(sorted(names)[:8])
    raise StartupError(
        f"{tensors.origin} has a projector of the {kinds[0] if kinds else 'unknown'} kind "
        f"({listed}). Only the swiglu and mlp layouts are supported"
    )


def join_frames(frames: Tensor, stride: int) -> Tensor:
    """Lay each `stride` frames end to end. Those left over are dropped."""
    count = len(frames) // stride
    return frames[: count * stride].reshape(count, stride * frames.shape[1])


class Projector:
    def __init__(
        self, tensors: Tensors, config: ASRConfig, widths: tuple[int, int], runtime: Runtime
    ) -> None:
        """`widths` are the encoder's and the language model's."""
        _check_widths(config, widths)
        self._tensors, self._stride = tensors, config.projector_pool_stride
        self._runtime = replace(runtime, int8=False)
        joined, self._width = self._stride * widths[0], widths[1]
        self._gated = config.layout == "swiglu"
        self._last_gain: Tensor | None = None
        if self._gated:
            hidden = config.projector_hidden_dim or 4 * widths[0]
            self._first_gain = self._gain("ln_pre", joined)
            self._up_proj = self._linear(["proj.w1", "proj.w2"], hidden, joined)
            self._down_proj = self._linear(["proj.w3"], self._width, hidden)
            self._last_gain = self._gain("ln_post", self._width)
        else:
            hidden = config.projector_hidden_dim or self._width
            self._up_proj = self._linear(["linear_1"], hidden, joined)
            self._first_gain = self._gain("norm", hidden)
            self._down_proj = self._linear(["linear_2"], self._width, hidden)
            if f"{_PREFIX}norm_2.weight" in tensors:
                self._last_gain = self._gain("norm_2", self._width)

    def _gain(self, name: str, width: int) -> Tensor:
        return self._tensors.take(f"{_PREFIX}{name}.weight", width).to(self._runtime.device)

    def _linear(self, names: list[str], *shape: int) -> Linear:
        weights = [self._tensors.take(f"{_PREFIX}{name}.weight", *shape) for name in names]
        layer = make_linear(torch.cat(weights), None, self._runtime)
        dtype = self._runtime.dtype
        return lambda x: layer(x.to(dtype)).float()

    def __call__(self, frames: Tensor) -> Tensor:
        """One clip's [frames, encoder width] to float32 [fewer frames, model width]."""
        if self._gated:
            frames = F.pad(frames, (0, 0, 0, -len(frames) % self._stride))
        x = join_frames(frames, self._stride).float()
        if not len(x):
            return x.new_zeros(0, self._width)
        if self._gated:
            gate, value = self._up_proj(_normed(x, self._first_gain)).chunk(2, -1)
            x = self._down_proj(F.silu(gate) * value)
        else:
            x = self._down_proj(F.gelu(_normed(self._up_proj(x), self._first_gain)))
        return x if self._last_gain is None else _normed(x, self._last_gain)


def _normed(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, _EPSILON)


def _check_widths(config: ASRConfig, widths: tuple[int, int]) -> None:
    for name, stated, model, actual in (
        ("encoder_dim", config.encoder_dim, config.audio_model_id, widths[0]),
        ("llm_dim", config.llm_dim, config.text_model_id, widths[1]),
    ):
        if stated not in (None, actual):
            raise StartupError(f"config.json has {name} {stated}, but {model} is {actual} wide")
