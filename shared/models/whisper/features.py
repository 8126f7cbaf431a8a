"""Whisper's log-mel features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.models.mel import mel_filters

HOP = 160
SAMPLES_A_POSITION = 2 * HOP  # the encoder halves the frames

_WINDOW = 400
_FLOOR = 1e-10
_RANGE_DECADES = 8.0


class LogMel:
    def __init__(self, bins: int, device: torch.device) -> None:
        self._filters = mel_filters(bins, _WINDOW).to(device)
        self._window = torch.hann_window(_WINDOW, device=device)

    def __call__(self, samples: Tensor, frames: int) -> Tensor:
        """[frames, bins], as if the samples were padded with silence to that many frames."""
        # The padding's spectrum is known, so a CPU computes only the frames that touch sound.
        # A GPU would make a new plan of its transform for each length.
        length = frames * HOP if samples.is_cuda else min(frames * HOP, len(samples) + 2 * _WINDOW)
        padded = F.pad(samples, (0, length - len(samples)))
        spectrum = torch.stft(padded, _WINDOW, HOP, window=self._window, return_complex=True)
        power = (spectrum.real.square() + spectrum.imag.square()).T[:frames]
        mel = F.pad(power @ self._filters.T, (0, 0, 0, frames - len(power)))
        decades = mel.clamp_min(_FLOOR).log10()
        return (decades.maximum(decades.max() - _RANGE_DECADES) + 4) / 4
