"""Whisper's decoder as one compiled graph with 8-bit weights, for a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shared.kernels.step_graph import CONTRIB, BoundStep, GraphBuilder, StepGraph
from shared.models.whisper.weights import WeightReader
from shared.runtime.arena import Step
from shared.runtime.device import Runtime

_BLOCK = 128


def _cross_attention(graph: GraphBuilder, queries: str, layer: int, heads: int, width: int) -> str:
    """A chunk's beams attend as one row of several queries, so they share its keys.

    Keys and values are the left operands, which ONNX Runtime reads without repacking them.
    """
    keys = graph.input(f"cross{2 * layer}", ["slots", heads, "positions", width])
    values = graph.input(f"cross{2 * layer + 1}", ["slots", heads, width, "positions"])
    slots = graph.op("Shape", keys, end=1)
    by_slot = graph.op("Concat", slots, graph.constant([-1, heads, width]), axis=0)
    by_head = graph.op("Transpose", graph.op("Reshape", queries, by_slot), perm=[0, 2, 3, 1])
    weights = graph.op("Softmax", graph.op("MatMul", keys, by_head), axis=2)
    mixed = graph.op("Transpose", graph.op("MatMul", values, weights), perm=[0, 3, 1, 2])
    return graph.op("Reshape", mixed, graph.op("Shape", queries))


def _describe(graph: GraphBuilder, reader: WeightReader) -> str:
    width, heads = reader.config.width, reader.config.decoder.heads
    x = graph.input("embedded", ["rows", "count", width])

    def normed(weights: tuple[Tensor, Tensor], norm: tuple[Tensor, Tensor]) -> str:
        return graph.linear(
            graph.layer_norm(x, width), *weights, norm=norm, block=_BLOCK, spread=True
        )

    def add(value: str, weights: tuple[Tensor, Tensor]) -> str:
        return graph.op("Add", x, graph.linear(value, *weights, block=_BLOCK))

    for number, (layer, cross) in enumerate(reader.decoder_layers()):
        qkv = normed(layer.qkv, layer.attention_norm)
        mixed = graph.self_attention([qkv], heads, heads, width // heads, scale=1.0)
        x = add(mixed, layer.attention_output)
        queries = normed(cross.query, cross.norm)
        x = add(_cross_attention(graph, queries, number, heads, width // heads), cross.output)
        expanded = normed(layer.expand, layer.feed_norm)
        x = add(graph.op("Gelu", expanded, domain=CONTRIB), layer.contract)
    norm = reader.norm("decoder.layer_norm")
    return graph.head(graph.layer_norm(x, width), reader.head(), norm, _BLOCK, spread=True)


class GraphDecoder:
    name = "8-bit graph"
    dtype = torch.float32
    fixed_shapes = False

    def __init__(self, reader: WeightReader, runtime: Runtime) -> None:
        self._graph = StepGraph(lambda graph: _describe(graph, reader), runtime.threads)
        tokens, self._positions = reader.embeddings()
        self._tokens = tokens.half()  # as they were trained
        # An ONNX Runtime that cannot run the graph must fail now, while torch can still step in.
        stack = reader.config.decoder
        memory = torch.zeros(2, 2 * stack.layers, 1, stack.heads, 2, tokens.shape[1] // stack.heads)
        self.read([0], 0, *memory)

    def store_cross(self, slot: Tensor, keys_and_values: Tensor) -> None:
        keys, values = keys_and_values
        slot[0].copy_(keys)
        slot[1].view(values.mT.shape).copy_(values.mT)

    def _bind(self, cache: Tensor, cross: Tensor) -> BoundStep:
        layers = {
            f"cross{number}": layer.view(layer.mT.shape) if number % 2 else layer
            for number, layer in enumerate(cross)
        }
        return self._graph.bind(cache, layers)

    def read(self, tokens: Sequence[int], start: int, cache: Tensor, cross: Tensor) -> Tensor:
        end = start + len(tokens)
        embedded = self._tokens[list(tokens)] + self._positions[start:end]
        return self._bind(cache, cross)([end], embedded=embedded[None])[0]

    def stepper(self, cache: Tensor, cross: Tensor) -> Step:
        bound = self._bind(cache, cross)

        def step(tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
            ids, places = torch.tensor([tokens, positions])[..., None]
            embedded = self._tokens[ids] + self._positions[places]
            return bound([position + 1 for position in positions], embedded=embedded)

        return step
