"""Random arguments for Triton's kernels, of any size."""

import torch

from shared.kernels import samples
from shared.kernels.operators import Heads, Norm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def heads_of(count, kv_count, width, *, rotary=False, qk_norm=False):
    gains = 1 + torch.randn(count + kv_count, width, device=DEVICE) / 4 if qk_norm else None
    return Heads(0, count, kv_count, width, width**-0.5, 1e-6, rotary, gains)


def norm_arguments(width, dtype, kind="layer", *, adds=True, replaces=False):
    gain, bias = 1 + torch.randn(2, width, device=DEVICE) / 4
    norm = Norm((gain.clone(), bias.clone() if kind == "layer" else None), kind, 1e-5, replaces)
    stream = torch.empty(1, width, device=DEVICE)
    return samples.add_norm(stream, stream.to(dtype) if adds else None, norm, dtype)


def paged_arguments(heads, dtype, positions):
    angles = torch.rand(max(positions) + 1, 1, heads.width // 2, device=DEVICE) * 6
    rotary = torch.polar(torch.ones_like(angles), angles) if heads.rotary else None
    width = (heads.count + 2 * heads.kv_count) * heads.width
    qkv = torch.empty(1, width, dtype=dtype, device=DEVICE)
    return samples.paged_attention(heads, qkv, rotary, at=tuple(positions))


def cross_arguments(heads, dtype, beams, windows):
    queries = torch.empty(1, beams, heads.count * heads.width, dtype=dtype, device=DEVICE)
    return samples.cross_attention(heads, queries, windows=tuple(windows))
