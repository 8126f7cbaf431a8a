"""From samples to the encoder's frames: log-mel features, and convolutions that subsample them."""

from pathlib import Path
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.feature_settings import read_feature_settings
from shared.checkpoints.tensors import Tensors
from shared.kernels.linear import make_linear
from shared.models.mel import mel_filters
from shared.runtime.device import Runtime

Length = TypeVar("Length", int, Tensor)

_FEATURES = {"n_fft": 512, "win_length": 400, "hop_length": 160, "preemphasis": 0.97}
_LOG_GUARD, _EPSILON = 2**-24, 1e-5


def within(lengths: Tensor, count: int) -> Tensor:
    """[clips, count], true where a clip has a frame."""
    return torch.arange(count, device=lengths.device) < lengths[:, None]


class LogMel:
    def __init__(self, folder: Path, bins: int, device: torch.device) -> None:
        settings = _FEATURES | read_feature_settings(folder)
        self.hop, self._size = int(settings["hop_length"]), int(settings["n_fft"])
        self._preemphasis = settings["preemphasis"] or 0.0
        self._filters = mel_filters(bins, self._size).T.to(device)
        self._window = torch.hann_window(int(settings["win_length"]), False, device=device)

    def __call__(self, samples: Tensor, lengths: Tensor) -> Tensor:
        """[clips, frames, bins]. Each bin has a mean of 0 and a spread of 1 over its clip."""
        samples = samples - self._preemphasis * F.pad(samples[:, :-1], (1, 0))
        samples = samples * within(lengths, samples.shape[1])
        sizes = self._size, self.hop, len(self._window)
        spectrum = samples.stft(*sizes, self._window, pad_mode="constant", return_complex=True)
        power = (spectrum.real.square() + spectrum.imag.square()).mT[:, :-1]
        mel = (power @ self._filters + _LOG_GUARD).log()
        real = within(lengths // self.hop, mel.shape[1])[..., None]
        count = real.sum(1, keepdim=True)
        centred = (mel - (mel * real).sum(1, keepdim=True) / count) * real
        return centred / ((centred.square().sum(1, keepdim=True) / (count - 1)).sqrt() + _EPSILON)


class Subsampling:
    """Each stage shortens time and frequency. After the first, they are depthwise separable."""

    def __init__(self, tensors: Tensors, config: ConfigFile, runtime: Runtime) -> None:
        channels = config.size("subsampling_conv_channels")
        kernel = config.size("subsampling_conv_kernel_size")
        self._runtime, self._stride = runtime, config.size("subsampling_conv_stride")
        self._kernel, self._stages = kernel, []
        for stage in range(config.size("subsampling_factor", least=2).bit_length() - 1):
            name = f"encoder.subsampling.layers.{max(0, 3 * stage - 1)}"
            weight, bias = tensors.biased(name, channels, 1, kernel, kernel)
            weight = runtime.place(weight).to(memory_format=torch.channels_last)
            pointwise = None
            if stage:
                name = f"encoder.subsampling.layers.{3 * stage}"
                mixing, shift = tensors.biased(name, channels, channels, 1, 1)
                pointwise = make_linear(mixing.flatten(1), shift, runtime)
            self._stages.append((weight, runtime.place(bias), pointwise))
        self.factor = self._stride ** len(self._stages)
        width, bins = config.size("hidden_size"), self.shortened(config.size("num_mel_bins"))
        weight, bias = tensors.biased("encoder.subsampling.linear", width, channels * bins)
        # Here a frame has its channels last.
        weight = weight.unflatten(1, (channels, bins)).mT.flatten(1)
        scale = width**0.5 if config.values["scale_input"] else 1.0
        self._linear = make_linear(weight * scale, bias * scale, runtime)

    def _step(self, length: Length) -> Length:
        return (length + (self._kernel - 1) // 2 * 2 - self._kernel) // self._stride + 1

    def shortened(self, length: Length) -> Length:
        for _ in self._stages:
            length = self._step(length)
        return length

    def __call__(self, features: Tensor, lengths: Tensor | None) -> Tensor:
        """[clips, frames, width]. `lengths` is None where no clip is padded."""
        x = self._runtime.place(features)[..., None]
        for weight, bias, pointwise in self._stages:
            padding, groups = (self._kernel - 1) // 2, x.shape[3]
            x = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, self._stride, padding, 1, groups)
            x = x.permute(0, 2, 3, 1)
            x = (pointwise(x) if pointwise else x).relu_()
            if lengths is not None:
                lengths = self._step(lengths)
                x = x.mul_(within(lengths, x.shape[1])[..., None, None])
        return self._linear(x.flatten(2)).float()
