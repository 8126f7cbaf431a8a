"""The Llama family's one-token step as an 8-bit graph, for a CPU."""

import torch
from torch import Tensor

from shared.kernels.step_graph import CONTRIB, GraphBuilder, StepGraph
from speech_llm.llama_weights import LayerWeights, LlamaWeights

_BLOCK = 64
# Spreading outliers more than halves the rounding error, at a fixed cost for each layer. Below
# this width that cost is a fifth of a step, so only the head, which gains the most, has it.
_SPREAD_WIDTH = 1024


class _Describer:
    def __init__(self, graph: GraphBuilder, weights: LlamaWeights) -> None:
        self._graph, self._weights = graph, weights
        angles = weights.angles()
        self._rotary_tables = graph.constant(angles.cos()), graph.constant(angles.sin())

    def logits(self) -> str:
        graph, weights = self._graph, self._weights
        x = graph.input("embedded", ["rows", "new", weights.width])
        for layer in weights.layers():
            x = graph.op("Add", x, self._attention(self._normed(x, layer.attention_gain), layer))
            x = graph.op("Add", x, self._feed_forward(self._normed(x, layer.feed_gain), layer))
        gain, head = weights.head()
        return graph.head(
            self._normed(x, gain), head, (torch.ones_like(gain), None), _BLOCK, spread=True
        )

    def _normed(self, x: str, gain: Tensor) -> str:
        gains, epsilon = self._graph.constant(gain), self._weights.epsilon
        return self._graph.op("SimplifiedLayerNormalization", x, gains, epsilon=epsilon, axis=-1)

    def _linear(self, x: str, weight: Tensor) -> str:
        spread = self._weights.width >= _SPREAD_WIDTH
        return self._graph.linear(x, weight, block=_BLOCK, spread=spread)

    def _split(self, x: str, sizes: list[int]) -> list[str]:
        later = [f"{x}_{number}" for number in range(1, len(sizes))]
        return [
            self._graph.op("Split", x, self._graph.constant(sizes), also=later, axis=-1),
            *later,
        ]

    def _normed_heads(self, x: str, gain: Tensor) -> str:
        graph = self._graph
        heads = graph.op("Reshape", x, graph.constant([0, 0, -1, len(gain)]))
        return graph.op("Reshape", self._normed(heads, gain), graph.constant([0, 0, -1]))

    def _attention(self, x: str, layer: LayerWeights) -> str:
        heads, layout = self._weights.heads, self._weights.layout
        qkv = [self._linear(x, layer.qkv)]
        if layer.head_gains is not None:
            sizes = [count * layout.head_width for count in (heads, *[layout.key_heads] * 2)]
            query, key, value = self._split(qkv[0], sizes)
            gains = layer.head_gains
            qkv = [self._normed_heads(query, gains[0]), self._normed_heads(key, gains[-1]), value]
        mixed = self._graph.self_attention(
            qkv,
            heads,
            layout.key_heads,
            layout.head_width,
            *(self._rotary_tables if layer.rotary else ()),
            do_rotary=int(layer.rotary),
            rotary_interleaved=1,
        )
        return self._graph.linear(mixed, layer.mix, block=_BLOCK)

    def _feed_forward(self, x: str, layer: LayerWeights) -> str:
        gate, value = self._split(self._linear(x, layer.expand), [len(layer.expand) // 2] * 2)
        silu = self._graph.op("QuickGelu", gate, domain=CONTRIB, alpha=1.0)
        return self._linear(self._graph.op("Mul", silu, value), layer.contract)


def compile_step(weights: LlamaWeights, threads: int) -> StepGraph:
    graph = StepGraph(lambda builder: _Describer(builder, weights).logits(), threads)
    cache = torch.empty(weights.layout.shape(1, 1))
    graph.bind(cache)([1], embedded=torch.ones(1, 1, weights.width))
    return graph
