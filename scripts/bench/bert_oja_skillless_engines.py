"""The classifier's contenders. Each takes a list of texts and gives each one's scores."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.harness import THREADS, load_handler

Classify = Callable[[list[str]], list[list[float]]]

_ORIGINAL_BATCH = 1024


def ours(weights: str) -> Classify:
    handler = load_handler("bert_oja_skillless", weights)
    return lambda texts: [[x["score"] for x in row] for row in handler({"inputs": texts})]


def _stock(weights: str, dtype: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)  # a base model gets a random head, which times like any other
    model = AutoModelForSequenceClassification.from_pretrained(weights, dtype=getattr(torch, dtype))
    return AutoTokenizer.from_pretrained(weights), model.eval()


def with_head(weights: str, folder: str) -> Callable[[Any], None]:
    for part in _stock(weights, "float32"):
        part.save_pretrained(folder)
    return lambda _: None


def sorted_transformers(weights: str, dtype: str, batch: int) -> Classify:
    import torch

    tokenizer, model = _stock(weights, dtype)

    @torch.inference_mode()
    def classify(texts: list[str]) -> list[list[float]]:
        ids = tokenizer(texts, truncation=True, max_length=128)["input_ids"]
        order = sorted(range(len(texts)), key=lambda index: len(ids[index]))
        scores = torch.empty(len(texts), model.config.num_labels)
        for start in range(0, len(order), batch):
            some = order[start : start + batch]
            inputs = tokenizer.pad({"input_ids": [ids[i] for i in some]}, return_tensors="pt")
            scores[some] = model(**inputs).logits.float().softmax(-1)
        return scores.tolist()

    return classify


def original(weights: str, graph: str) -> Classify:
    """A stock export on ONNX Runtime, with each 1,024 texts padded to their longest."""
    import onnxruntime
    import torch

    tokenizer, model = _stock(weights, "float32")
    encode = functools.partial(tokenizer, padding=True, truncation=True, max_length=128)
    names = ["input_ids", "attention_mask"]
    if not Path(graph).exists():
        sample = encode(["Short", "And a longer one"], return_tensors="pt")
        axes = {name: {0: "texts", 1: "tokens"} for name in names}
        inputs = tuple(sample[name] for name in names)
        torch.onnx.export(model, inputs, graph, input_names=names, dynamic_axes=axes, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(graph, options)

    def classify(texts: list[str]) -> list[list[float]]:
        scores = []
        for start in range(0, len(texts), _ORIGINAL_BATCH):
            inputs = encode(texts[start : start + _ORIGINAL_BATCH], return_tensors="np")
            logits = session.run(None, {name: inputs[name] for name in names})[0]
            scores += torch.from_numpy(logits).softmax(-1).tolist()
        return scores

    return classify
