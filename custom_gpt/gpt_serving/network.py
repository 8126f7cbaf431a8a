"""The model as it is served: a pass over a prompt, and a one-token step on its cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt_serving.checkpoint import Checkpoint
from shared.kernels.linear import Gelu, Linear, make_linear
from shared.kernels.step_graph import CONTRIB, GraphBuilder, StepGraph, build_if_wanted, fold_norm
from shared.runtime.device import Runtime, use_threads
from shared.runtime.stepping import CachedAttention, CacheLayout, GraphSteps, Steps, torch_steps

# From this many tokens, native bfloat16 products beat the 8-bit graph, which is made for few rows.
LONG_PROMPT = 64
_BLOCK = 128  # weights, and activations, that share one 8-bit scale


@dataclass(frozen=True)
class _Layer:
    qkv: Linear
    mix: Linear
    expand: Linear
    shrink: Linear


class TorchNetwork:
    """The residual stream and the logits' common level stay in float32, whatever the precision.

    Rounding them is what costs GPT-2 its accuracy in bfloat16: both reach the hundreds.
    """

    def __init__(self, checkpoint: Checkpoint, vocabulary: int, runtime: Runtime) -> None:
        self._config, self._runtime = checkpoint.config, runtime
        self._layers = [self._layer(checkpoint, f"h.{n}") for n in range(self._config.n_layer)]
        head, shift = fold_norm(checkpoint.head()[:vocabulary], None, checkpoint.layer("ln_f"))
        self._level = head.mean(0).to(runtime.device)
        self._head = make_linear(head.sub_(head.mean(0)), None, runtime)
        self._shift = (torch.zeros(vocabulary) if shift is None else shift).to(runtime.device)

    def _layer(self, checkpoint: Checkpoint, name: str) -> _Layer:
        def linear(part: str, norm: str | None = None, gelu: Gelu = None) -> Linear:
            weight, bias = checkpoint.layer(f"{name}.{part}")
            if norm:
                weight, bias = fold_norm(weight, bias, checkpoint.layer(f"{name}.{norm}"))
            return make_linear(weight, bias, self._runtime, gelu)

        return _Layer(
            linear("attn.c_attn", "ln_1"),
            linear("attn.c_proj"),
            linear("mlp.c_fc", "ln_2", self._config.gelu),
            linear("mlp.c_proj"),
        )

    def prompt(self, x: Tensor, cache: Tensor | None) -> Tensor:
        """Fill a cache of one row from embeddings [tokens, width], and give the last logits."""
        use_threads(self._runtime.threads)
        for number, layer in enumerate(self._layers):
            qkv = self._project(layer, x).permute(1, 2, 0, 3)[:, None]
            if cache is not None:
                cache[2 * number : 2 * number + 2, :, :, : len(x)] = qkv[1:]
            query, key, value = qkv
            last = layer is self._layers[-1]
            if last:  # nothing reads its other positions
                x, query = x[-1:], query[:, :, -1:]
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=not last)
            x = self._finish(layer, x, mixed[0].transpose(0, 1).flatten(1))
        return self._logits(x)

    def step(self, x: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        attend = CachedAttention(cache, positions)
        for number, layer in enumerate(self._layers):
            x = self._finish(layer, x, attend(number, *self._project(layer, x).unbind(1)))
        return self._logits(x)

    def _normed(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=self._config.layer_norm_epsilon)

    def _project(self, layer: _Layer, x: Tensor) -> Tensor:
        qkv = layer.qkv(self._normed(x).to(self._runtime.dtype))
        return qkv.unflatten(1, (3, self._config.n_head, -1))

    def _finish(self, layer: _Layer, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + layer.mix(mixed)
        return x + layer.shrink(layer.expand(self._normed(x).to(self._runtime.dtype)))

    def _logits(self, x: Tensor) -> Tensor:
        x = self._normed(x)
        return self._head(x.to(self._runtime.dtype)) + self._shift + (x @ self._level)[:, None]


def describe_graph(graph: GraphBuilder, checkpoint: Checkpoint, vocabulary: int) -> str:
    config = checkpoint.config
    heads, width = config.n_head, config.n_embd

    def normed(x: str) -> str:
        return graph.layer_norm(x, width, config.layer_norm_epsilon)

    def linear(x: str, name: str, norm: str | None = None) -> str:
        folded = checkpoint.layer(norm) if norm else None
        return graph.linear(
            x, *checkpoint.layer(name), norm=folded, block=_BLOCK, spread=bool(norm)
        )

    x = graph.input("embedded", ["rows", "new", width])
    for name in (f"h.{number}" for number in range(config.n_layer)):
        qkv = linear(normed(x), f"{name}.attn.c_attn", f"{name}.ln_1")
        mixed = graph.self_attention([qkv], heads, heads, width // heads)
        x = graph.op("Add", x, linear(mixed, f"{name}.attn.c_proj"))
        inner = linear(normed(x), f"{name}.mlp.c_fc", f"{name}.ln_2")
        inner = graph.op("Gelu" if config.gelu == "exact" else "FastGelu", inner, domain=CONTRIB)
        x = graph.op("Add", x, linear(inner, f"{name}.mlp.c_proj"))
    head = checkpoint.head()[:vocabulary]
    return graph.head(normed(x), head, checkpoint.layer("ln_f"), _BLOCK, spread=True)


class Network:
    """Chooses the fastest accurate path. It scores only the first `vocabulary` ids."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int, runtime: Runtime) -> None:
        config = checkpoint.config
        self.block_size = config.block_size
        self.layout = CacheLayout(config.n_layer, config.n_head, config.n_embd // config.n_head)
        self.device = runtime.device
        self._tokens = checkpoint.tensor("wte.weight").to(runtime.device)
        self._positions = checkpoint.tensor("wpe.weight").to(runtime.device)
        self._graph = build_if_wanted(
            runtime, lambda: self._compile(checkpoint, vocabulary, runtime)
        )
        self._torch: TorchNetwork | None = None
        self.steps: Steps
        if self._graph is None:
            # One 8-bit scale a row, which is all that torch has, is too coarse for a GPT.
            runtime = replace(runtime, int8=False)
            network = self._torch = TorchNetwork(checkpoint, vocabulary, runtime)
            self.steps = torch_steps(
                lambda tokens, at, cache: network.step(self._embed(tokens, at), at, cache),
                self.layout,
                runtime,
            )
            cache_dtype = runtime.dtype
            self.description = f"{runtime.precision}, torch"
        else:
            self.steps = GraphSteps(self._graph, self._embed, self.layout)
            cache_dtype = torch.float32
            self.description = "int8, ONNX Runtime"
            if not runtime.int8 and self.block_size >= LONG_PROMPT:
                self._torch = TorchNetwork(checkpoint, vocabulary, runtime)
                self.description += f" (long prompts: {runtime.precision}, torch)"
        self.position_bytes = math.prod(self.layout.shape(1, 1)) * cache_dtype.itemsize

    def _compile(self, checkpoint: Checkpoint, vocabulary: int, runtime: Runtime) -> StepGraph:
        graph = StepGraph(
            lambda builder: describe_graph(builder, checkpoint, vocabulary), runtime.threads
        )
        graph.bind(torch.empty(self.layout.shape(1, 1)))([1], embedded=self._tokens[None, :1])
        return graph

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return F.embedding(tokens, self._tokens) + F.embedding(positions, self._positions)

    def prompt(self, tokens: Sequence[int], cache: Tensor | None = None) -> Tensor:
        """The logits [1, vocabulary] after `tokens`, whose keys and values fill a one-row cache."""
        ids = torch.tensor(tokens, device=self.device)
        x = self._embed(ids, torch.arange(len(tokens), device=self.device))
        if self._torch and not (self._graph and len(tokens) < LONG_PROMPT):
            return self._torch.prompt(x, cache)
        assert self._graph
        cache = torch.empty(self.layout.shape(1, len(tokens))) if cache is None else cache
        return self._graph.bind(cache)([len(tokens)], embedded=x[None])
