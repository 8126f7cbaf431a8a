"""Write a classifier as an ONNX graph, straight from its tensors, and record which they were.

It has Optimum's inputs and ONNX Runtime's fused operators, which run on a CPU and on CUDA.
"""

import hashlib
import json
import os
from pathlib import Path

from advert_classifier.checkpoint import ClassifierCheckpoint
from advert_classifier.graph_builder import CONTRIB, WEIGHTS_FILE, GraphBuilder
from advert_classifier.weights import Affine, Layer, Weights
from shared.checkpoints.json_files import read_json
from shared.checkpoints.tensors import weight_files
from shared.scratch import scratch_folder

GRAPH_FILE = "classifier.graph"
_RECORD_FILE = "source.json"
_FORMAT = 1
_INT32, _INT64 = 6, 7  # ONNX's type codes
# What the graph depends on that the tensors do not show.
_CONFIG_KEYS = ("model_type", "num_attention_heads", "layer_norm_eps", "pad_token_id")


def fingerprint(checkpoint: ClassifierCheckpoint) -> str:
    facts = [_FORMAT, *(getattr(checkpoint.config, key, None) for key in _CONFIG_KEYS)]
    for file in weight_files(checkpoint.folder):
        with file.open("rb") as content:
            facts.append(hashlib.file_digest(content, "sha256").hexdigest())
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def recorded_fingerprint(folder: Path) -> str | None:
    return read_json(folder / _RECORD_FILE).get("fingerprint")


class _Description:
    def __init__(self, graph: GraphBuilder, weights: Weights) -> None:
        self._graph, self._weights = graph, weights
        self._op, self._constant = graph.op, graph.constant

    def logits(self) -> str:
        op, weights = self._op, self._weights
        ids, mask = self._input("input_ids"), self._input("attention_mask")
        x = self._embed(ids, mask)
        mask = op("Cast", mask, to=_INT32)
        for number, layer in enumerate(weights.layers(), 1):
            x = self._layer(x, mask, layer, last=number == weights.depth)
        pooled = op(weights.head_activation.capitalize(), self._linear(x, weights.pooler))
        return op("Flatten", self._linear(pooled, weights.classifier))

    def _input(self, name: str) -> str:
        return self._graph.input(name, ["texts", "tokens"], "int64")

    def _positions(self, ids: str, mask: str) -> str:
        op, constant, pad = self._op, self._constant, self._weights.position_pad
        if pad is None:
            return op("CumSum", mask, constant(1), exclusive=1)
        counted = op("Cast", op("Not", op("Equal", ids, constant(pad))), to=_INT64)
        return op("Add", op("Mul", op("CumSum", counted, constant(1)), counted), constant(pad))

    def _embed(self, ids: str, mask: str) -> str:
        op, constant, weights = self._op, self._constant, self._weights
        x = op("Gather", constant(weights.words), ids)
        if weights.types is not None:
            x = op("Add", x, op("Gather", constant(weights.types), self._input("token_type_ids")))
        places = op("Gather", constant(weights.positions), self._positions(ids, mask))
        return self._add_and_norm(x, places, weights.embedding_norm)

    def _product(self, x: str, tensors: Affine) -> tuple[str, str]:
        """The product, and the bias apart, for the next operator to add."""
        product = self._op("MatMul", x, self._constant(tensors.weight.T))
        return product, self._constant(tensors.bias)

    def _linear(self, x: str, tensors: Affine) -> str:
        return self._op("Add", *self._product(x, tensors))

    def _add_and_norm(self, x: str, y: str, norm: Affine, *bias: str) -> str:
        inputs = (x, y, *map(self._constant, norm), *bias)
        epsilon = self._weights.epsilon
        return self._op("SkipLayerNormalization", *inputs, domain=CONTRIB, epsilon=epsilon)

    def _layer(self, x: str, mask: str, layer: Layer, last: bool) -> str:
        op, constant = self._op, self._constant
        qkv = constant(layer.qkv.weight.T), constant(layer.qkv.bias)
        mixed = op("Attention", x, *qkv, mask, domain=CONTRIB, num_heads=self._weights.heads)
        if last:  # only the first token reaches the head
            x, mixed = (op("Gather", value, constant([0]), axis=1) for value in (x, mixed))
        change, bias = self._product(mixed, layer.attention_out)
        x = self._add_and_norm(change, x, layer.attention_norm, bias)
        inner = op("BiasGelu", *self._product(x, layer.up), domain=CONTRIB)
        change, bias = self._product(inner, layer.down)
        return self._add_and_norm(change, x, layer.norm, bias)


def export(checkpoint: ClassifierCheckpoint, folder: Path, source: str) -> None:
    """Write the graph into `folder`. The record, of fingerprint `source`, appears last."""
    folder.mkdir(exist_ok=True)
    with scratch_folder("draft-", folder) as draft:
        with (draft / WEIGHTS_FILE).open("wb") as tensors:
            graph = GraphBuilder(tensors)
            graph.output(_Description(graph, Weights(checkpoint)).logits())
        (draft / GRAPH_FILE).write_bytes(graph.serialize())
        record = {"format": _FORMAT, "fingerprint": source}
        (draft / _RECORD_FILE).write_text(json.dumps(record) + "\n")
        # Replacing leaves whole files for any other process that is reading or writing them.
        for file in (WEIGHTS_FILE, GRAPH_FILE, _RECORD_FILE):
            os.replace(draft / file, folder / file)
