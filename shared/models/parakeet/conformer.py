"""A Conformer block: attention with relative positions, then a convolution, between two MLPs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.tensors import Tensors
from shared.kernels.linear import product
from shared.kernels.operators import Activation, Norm, Projection
from shared.kernels.torch_operators import Residual, TorchOperators
from shared.models.spec import Biased, stacked

# Mixes the frames of [clips, frames, width]. The mask is None where no clip is padded.
Mixer = Callable[[Tensor, Tensor | None], Tensor]
ByClip = Callable[[Mixer, Tensor], Tensor]  # applies one to a batch's rows

_EPSILON = 1e-5


def relative_positions(frames: int, width: int) -> Tensor:
    """Sines and cosines, side by side, of each distance from `frames - 1` down to its negative."""
    rates = 1 / 10_000 ** (torch.arange(0, width, 2) / width)
    angles = torch.arange(frames - 1, -frames, -1)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class ConformerBlock:
    def __init__(
        self,
        tensors: Tensors,
        name: str,
        config: ConfigFile,
        positions: Tensor,
        operators: TorchOperators,
    ) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self._heads, kernel = config.size("num_attention_heads"), config.size("conv_kernel_size")
        place, add = operators.runtime.place, operators.addition

        def layer(part: str, *shape: int) -> Biased:
            weight, bias = tensors.biased(f"{name}.{part}", *shape)
            return weight.squeeze(2) if len(shape) == 3 and shape[2] == 1 else weight, bias

        def project(
            norm: str, weights: Biased, activation: Activation | None = None
        ) -> Projection[Residual, Tensor]:
            gains = Norm(layer(f"norm_{norm}", width), "layer", _EPSILON)
            return operators.projection(gains, weights, activation)

        def half_mlp(part: str) -> Callable[[Residual], Residual]:
            up = project(part, layer(f"{part}.linear1", inner, width), "silu")
            weight, bias = layer(f"{part}.linear2", width, inner)
            down = add((weight / 2, bias / 2))
            return lambda x: down(*up(x))

        self._first_mlp, self._last_mlp = half_mlp("feed_forward1"), half_mlp("feed_forward2")
        self._norm_out = operators.norm(
            Norm(layer("norm_out", width), "layer", _EPSILON, True), torch.float32
        )

        head_dim = width // self._heads
        qkv, qkv_bias = stacked([layer(f"self_attn.{one}_proj", width, width) for one in "qkv"])
        u, v = (tensors.take(f"{name}.self_attn.bias_{one}", self._heads, head_dim) for one in "uv")
        # Queries get one bias where they meet keys, and another where they meet positions.
        qkv_bias[:width] += u.flatten()
        self._position_bias = place(v - u)[:, None]
        self._qkv_proj = project("self_att", (qkv, qkv_bias))
        self._o_proj = add(layer("self_attn.o_proj", width, width))
        keys = product(positions, layer("self_attn.relative_k_proj", width, width)[0])
        keys = keys.unflatten(1, (self._heads, -1)).transpose(0, 1) * head_dim**-0.5
        self._position_keys = place(keys.contiguous())

        gated = layer("conv.pointwise_conv1", 2 * width, width, 1)
        self._conv_in = project("conv", gated, "glu")
        self._conv_out = add(layer("conv.pointwise_conv2", width, width, 1))
        taps, bias = tensors.biased(f"{name}.conv.depthwise_conv", width, 1, kernel)
        gain, shift = layer("conv.norm", width)
        mean, variance = (tensors.take(f"{name}.conv.norm.running_{x}") for x in ("mean", "var"))
        gain = gain * (variance + _EPSILON).rsqrt()  # the batch norm goes into the convolution
        self._taps = place(taps * gain[:, None, None])[:, :, None]
        self._conv_bias = place((bias - mean) * gain + shift)

    def __call__(self, x: Residual, by_clip: ByClip) -> Residual:
        x, qkv = self._qkv_proj(self._first_mlp(x))
        x, gated = self._conv_in(self._o_proj(x, by_clip(self._attend, qkv)))
        x = self._last_mlp(self._conv_out(x, by_clip(self._convolve, gated)))
        return Residual(self._norm_out(x)[0])

    def _attend(self, qkv: Tensor, real: Tensor | None) -> Tensor:
        query, keys, values = qkv.unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        frames, centre = qkv.shape[1], self._position_keys.shape[1] // 2
        distances = self._position_keys[:, centre - frames + 1 : centre + frames]
        scores = (query + self._position_bias) @ distances.mT
        # Each query's row is read from one column further left, which lines it up with the keys.
        strides = *scores.stride()[:2], 2 * frames - 2, 1
        bias = scores.as_strided((*scores.shape[:3], frames), strides, frames - 1)
        if real is not None:
            bias = torch.where(real[:, None, None], bias, -torch.inf).contiguous()
        return F.scaled_dot_product_attention(query, keys, values, bias).transpose(1, 2).flatten(2)

    def _convolve(self, x: Tensor, real: Tensor | None) -> Tensor:
        if real is not None:
            x = x * real[..., None]
        # As an image with its channels last, which has the fast depthwise kernels.
        image, padding = x[:, None].permute(0, 3, 1, 2), (0, self._taps.shape[3] // 2)
        mixed = F.conv2d(image, self._taps, self._conv_bias, 1, padding, 1, x.shape[2])
        return F.silu(mixed, inplace=True)[:, :, 0].mT
