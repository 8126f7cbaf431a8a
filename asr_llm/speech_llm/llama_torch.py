"""The Llama family in torch: the pass over prompts, and the step for GPUs and other precisions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels.linear import make_linear
from shared.runtime.device import Runtime, use_threads
from shared.runtime.stepping import CachedAttention
from speech_llm.llama_weights import LayerWeights, LlamaWeights

_QUERY_BLOCK = 128


@dataclass(frozen=True)
class Stretch:
    """Part of one prompt, to be read after the `start` positions that its cache already holds."""

    embedded: Tensor  # [positions, width]
    start: int
    cache: Tensor  # one row's: [2 * layers, key heads, room, head width]

    @property
    def end(self) -> int:
        return self.start + len(self.embedded)


def _normed(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """Fewer passes over `x` than `F.rms_norm` takes on a CPU."""
    if x.is_cuda:
        return F.rms_norm(x, x.shape[-1:], eps=epsilon).mul_(gain)
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
    return (x * squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()).mul_(gain)


class _Layer:
    """The residual stream, the norms and the rotation stay in float32, whatever the precision."""

    def __init__(self, weights: LayerWeights, model: LlamaWeights, runtime: Runtime) -> None:
        self._dtype, self._epsilon = runtime.dtype, model.epsilon
        self._heads, self._key_heads = model.heads, model.layout.key_heads
        self._rotary = weights.rotary
        self._attention_gain = weights.attention_gain.to(runtime.device)
        self._feed_gain = weights.feed_gain.to(runtime.device)
        gains = weights.head_gains
        self._head_gains = None if gains is None else gains.to(runtime.device)
        self._qkv, self._mix, self._contract = (
            make_linear(weight, None, runtime)
            for weight in (weights.qkv, weights.mix, weights.contract)
        )
        self._gate, self._value = (make_linear(w, None, runtime) for w in weights.expand.chunk(2))

    def project(self, x: Tensor, turns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [positions, heads or key heads, head width]."""
        qkv = self._qkv(_normed(x, self._attention_gain, self._epsilon).to(self._dtype))
        qkv = qkv.unflatten(1, (self._heads + 2 * self._key_heads, -1))
        qk = qkv[:, : -self._key_heads].float()
        if self._head_gains is not None:
            qk = _normed(qk, self._head_gains, self._epsilon)
        if self._rotary:
            qk = torch.view_as_real(torch.view_as_complex(qk.unflatten(2, (-1, 2))) * turns)
        qk = qk.flatten(2).to(self._dtype)
        return qk[:, : self._heads], qk[:, self._heads :], qkv[:, -self._key_heads :]

    def finish(self, x: Tensor, mixed: Tensor) -> None:
        """Add attention's result and the feed-forward part to `x`, in place."""
        x += self._mix(mixed)
        normed = _normed(x, self._feed_gain, self._epsilon).to(self._dtype)
        x += self._contract(F.silu(self._gate(normed), inplace=True).mul_(self._value(normed)))


class TorchLlama:
    def __init__(self, weights: LlamaWeights, runtime: Runtime, *, steps: bool) -> None:
        """Without `steps` it only reads prompts, and holds no output matrix."""
        self._runtime, self._epsilon = runtime, weights.epsilon
        angles = weights.angles()[:, None]
        self._turns = torch.polar(torch.ones_like(angles), angles).to(runtime.device)
        self._layers = [_Layer(layer, weights, runtime) for layer in weights.layers()]
        if steps:
            gain, head = weights.head()
            self._gain, self._head = gain.to(runtime.device), make_linear(head, None, runtime)

    def read(self, stretches: Sequence[Stretch]) -> None:
        """Write the stretches' keys and values into their caches. They share each product."""
        use_threads(self._runtime.threads)
        x = torch.cat([stretch.embedded for stretch in stretches])
        turns = torch.cat([self._turns[stretch.start : stretch.end] for stretch in stretches])
        sizes = [len(stretch.embedded) for stretch in stretches]
        for number, layer in enumerate(self._layers):
            queries, keys, values = (part.split(sizes) for part in layer.project(x, turns))
            caches = [one.cache[2 * number : 2 * number + 2, :, : one.end] for one in stretches]
            for stretch, cache, key, value in zip(stretches, caches, keys, values, strict=True):
                cache[0, :, stretch.start :] = key.transpose(0, 1)
                cache[1, :, stretch.start :] = value.transpose(0, 1)
            if layer is not self._layers[-1]:  # nothing reads the last one's output
                layer.finish(x, torch.cat(list(map(_attend, queries, caches))))

    def step(self, x: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        attend, turns = CachedAttention(cache, positions), self._turns[positions]
        for number, layer in enumerate(self._layers):
            layer.finish(x, attend(number, *layer.project(x, turns)))
        return self._head(_normed(x, self._gain, self._epsilon).to(self._runtime.dtype)).float()


def _attend(query: Tensor, cache: Tensor) -> Tensor:
    """Causal attention of the last positions in `cache` [2, key heads, positions, head width]."""
    if not query.is_cuda and query.dtype == torch.bfloat16:
        return _attend_in_blocks(query, cache)
    # Blank queries stand for the earlier positions, since the fast kernels take only a square.
    earlier = cache.shape[2] - len(query)
    padded = F.pad(query, (0, 0, 0, 0, earlier, 0))
    # Key heads stand where a batch would, each seen by its group of queries with no copy.
    grouped = padded.unflatten(1, (cache.shape[1], -1)).permute(1, 2, 0, 3)
    keys, values = cache.to(query.dtype)[:, :, None].expand(2, *grouped.shape)
    mixed = F.scaled_dot_product_attention(grouped, keys, values, is_causal=True)
    return mixed[:, :, earlier:].permute(2, 0, 1, 3).flatten(1)


def _attend_in_blocks(query: Tensor, cache: Tensor) -> Tensor:
    """On a CPU, SDPA gains nothing from bfloat16, and plain products take half its time."""
    keys, values = cache.to(query.dtype)
    grouped = query.unflatten(1, (len(keys), -1)).transpose(0, 1)
    end, blocks = keys.shape[1] - len(query), []
    for block in grouped.split(_QUERY_BLOCK, 1):
        count = block.shape[1]
        end += count
        scores = (block.flatten(1, 2) @ keys[:, :end].mT).mul_(query.shape[-1] ** -0.5)
        scores.unflatten(1, (count, -1))[..., -count:] += _later_positions()[:count, :, :count]
        blocks.append((scores.softmax(-1) @ values[:, :end]).view(block.shape).transpose(0, 1))
    return torch.cat(blocks).flatten(1)


@functools.cache
def _later_positions() -> Tensor:
    mask = torch.full((_QUERY_BLOCK, _QUERY_BLOCK), -torch.inf, dtype=torch.bfloat16)
    return mask.triu(1)[:, None]
