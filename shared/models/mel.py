"""The mel scale, which the speech models' features share."""

import math

import torch
from torch import Tensor

from shared.audio import SAMPLE_RATE


def mel_filters(bins: int, fft_size: int) -> Tensor:
    """Slaney's triangles [bins, frequencies] of equal area, logarithmic above 1 kHz."""
    knee, step = 15.0, math.log(6.4) / 27
    mels = torch.linspace(0, knee + math.log(SAMPLE_RATE / 2000) / step, bins + 2).double()
    edges = torch.where(mels < knee, mels * 1000 / knee, 1000 * ((mels - knee) * step).exp())
    low, centre, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = torch.linspace(0, SAMPLE_RATE / 2, fft_size // 2 + 1)
    triangles = torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
    return (triangles.clamp_min(0) * 2 / (high - low)).float()
