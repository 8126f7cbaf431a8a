"""Write a classifier as an ONNX graph, straight from its tensors, with a fingerprint of them.

It has Optimum's inputs and ONNX Runtime's fused operators, which run on a CPU and on CUDA.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from advert_classifier.checkpoint import ClassifierCheckpoint
from advert_classifier.graph_builder import CONTRIB, WEIGHTS_FILE, GraphBuilder
from advert_classifier.weights import BertWeights
from shared.checkpoints.json_files import read_json
from shared.checkpoints.tensors import weight_files
from shared.kernels.operators import Activation, Addition, Affine, Heads, Norm, Projection
from shared.models.layer import Layer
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


def exported_graph(folder: Path, digest: str) -> Path:
    """The graph in `folder`, if it was made from the weights that have this fingerprint."""
    if read_json(folder / _RECORD_FILE).get("fingerprint") != digest:
        raise ValueError("it was exported from other weights")
    return folder / GRAPH_FILE


class _Recording:
    """The operators as nodes of a graph. A value is a name, or the inputs of a later fused node."""

    device = torch.device("cpu")

    def __init__(self, graph: GraphBuilder, weights: BertWeights) -> None:
        self._graph, self._weights = graph, weights
        self._op, self._constant = graph.op, graph.constant

    def logits(self) -> str:
        op, weights = self._op, self._weights
        ids, mask = self._graph.input("input_ids"), self._graph.input("attention_mask")
        x, mask = self._embed(ids, mask), op("Cast", mask, to=_INT32)

        def first_token(value: str) -> str:
            return op("Gather", value, self._constant([0]), axis=1)

        def attend(heads: Heads, inputs: tuple[str, ...]) -> str:
            mixed = op("Attention", *inputs, mask, domain=CONTRIB, num_heads=heads.count)
            return first_token(mixed) if heads.layer == weights.depth else mixed

        for number, own in enumerate(weights.layers(scaled=False), 1):
            keep = first_token if number == weights.depth else None  # only it reaches the head
            x = Layer[Any, Any](own, weights.spec, self, number)(x, attend, keep=keep)
        normed = self._add_and_norm(x, weights.spec.norm_of(weights.last_norm))
        pooled = op(weights.head.activation.capitalize(), self._linear(normed, weights.head.dense))
        return op("Flatten", self._linear(pooled, weights.head.classifier))

    def projection(
        self, norm: Norm, layer: Affine, activation: Activation | None = None
    ) -> Projection[Any, Any]:
        def project(terms: tuple[str, ...]) -> tuple[str, Any]:
            x = self._add_and_norm(terms, norm)
            if activation:
                return x, self._op("BiasGelu", *self._product(x, layer), domain=CONTRIB)
            return x, (x, *self._constants(layer))  # the Attention node does its own product

        return project

    def addition(self, layer: Affine) -> Addition[Any, Any]:
        return lambda x, y: (x, *self._product(y, layer))

    def _positions(self, ids: str, mask: str) -> str:
        op, constant, pad = self._op, self._constant, self._weights.position_pad
        if pad is None:
            return op("CumSum", mask, constant(1), exclusive=1)
        counted = op("Cast", op("Not", op("Equal", ids, constant(pad))), to=_INT64)
        return op("Add", op("Mul", op("CumSum", counted, constant(1)), counted), constant(pad))

    def _embed(self, ids: str, mask: str) -> tuple[str, ...]:
        op, constant, weights = self._op, self._constant, self._weights
        x = op("Gather", constant(weights.words), ids)
        if weights.types is not None:
            x = op(
                "Add", x, op("Gather", constant(weights.types), self._graph.input("token_type_ids"))
            )
        return x, op("Gather", constant(weights.positions), self._positions(ids, mask))

    def _constants(self, tensors: Affine) -> tuple[str, str]:
        weight, bias = tensors
        assert bias is not None
        return self._constant(weight.t()), self._constant(bias)

    def _product(self, x: str, layer: Affine) -> tuple[str, str]:
        """The product, and the bias apart, for the next operator to add."""
        weight, bias = self._constants(layer)
        return self._op("MatMul", x, weight), bias

    def _linear(self, x: str, layer: Affine) -> str:
        return self._op("Add", *self._product(x, layer))

    def _add_and_norm(self, terms: tuple[str, ...], norm: Norm) -> str:
        """`terms` are two values, and may end in a bias."""
        inputs = (*terms[:2], *self._constants(norm.weights), *terms[2:])
        return self._op("SkipLayerNormalization", *inputs, domain=CONTRIB, epsilon=norm.epsilon)


def export(checkpoint: ClassifierCheckpoint, folder: Path, digest: str) -> Path:
    """Write the graph into `folder`. The record of the weights' fingerprint appears last."""
    logger.info("Exporting a graph to {}", folder)
    folder.mkdir(exist_ok=True)
    with scratch_folder("draft-", folder) as draft:
        with (draft / WEIGHTS_FILE).open("wb") as tensors:
            graph = GraphBuilder(tensors)
            graph.output(_Recording(graph, BertWeights(checkpoint)).logits())
        (draft / GRAPH_FILE).write_bytes(graph.serialize())
        record = {"format": _FORMAT, "fingerprint": digest}
        (draft / _RECORD_FILE).write_text(json.dumps(record) + "\n")
        # Replacing leaves whole files for any other process that is reading or writing them.
        for file in (WEIGHTS_FILE, GRAPH_FILE, _RECORD_FILE):
            os.replace(draft / file, folder / file)
    return folder / GRAPH_FILE
