"""The classifier's contenders. Each takes a list of texts and gives each one's scores."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.harness import THREADS, load_handler, native_bfloat16

Classify = Callable[[list[str]], list[list[float]]]

MAX_LENGTH = 128  # where the original cuts a text. Every engine does, so that their work is equal
_ORIGINAL_BATCH = 1024
_EPOCHS, _TRAINING_BATCH, _LEARNING_RATE = 10, 32, 3e-4


def ours(weights: str) -> Classify:
    handler = load_handler("bert_oja_skillless", weights)

    def classify(texts: list[str]) -> list[list[float]]:
        reply = handler({"inputs": texts, "parameters": {"max_length": MAX_LENGTH}})
        return [[entry["score"] for entry in row] for row in reply]

    return classify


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


def with_trained_head(weights: str, folder: str) -> Callable[[dict[str, int]], None]:
    """Takes each text's label, and saves a ModernBERT whose head alone was trained on them."""
    import torch

    def train(labelled: dict[str, int]) -> None:
        tokenizer, encoder = _stock(weights, "bfloat16" if native_bfloat16() else "float32")
        encoder.head = encoder.classifier = torch.nn.Identity()  # so its logits are the pooled rows
        pooled = _outputs(tokenizer, lambda x: encoder(**x).logits, _TRAINING_BATCH, [*labelled])
        labels, (_, model) = torch.tensor([*labelled.values()]), _stock(weights, "float32")
        head = torch.nn.Sequential(model.head, model.classifier)
        optimizer = torch.optim.AdamW(head.parameters(), _LEARNING_RATE)
        with torch.enable_grad():
            for _ in range(_EPOCHS):
                for rows in torch.randperm(len(labels)).split(_TRAINING_BATCH):
                    optimizer.zero_grad()
                    loss: Any = torch.nn.functional.cross_entropy(head(pooled[rows]), labels[rows])
                    loss.backward()
                    optimizer.step()
        for part in (tokenizer, model):
            part.save_pretrained(folder)

    return train


def _outputs(tokenizer: Any, model: Callable[[Any], Any], batch: int, texts: list[str]) -> Any:
    """`model` gives a row for each text of a padded batch. The batches are in order of length."""
    import torch

    ids = tokenizer(texts, truncation=True, max_length=MAX_LENGTH)["input_ids"]
    order = torch.tensor(list(map(len, ids))).argsort(stable=True)
    rows = [
        model(tokenizer.pad({"input_ids": [ids[i] for i in some.tolist()]}, return_tensors="pt"))
        for some in order.split(batch)
    ]
    return torch.cat(rows).float().cpu()[order.argsort()]


def _by_length(tokenizer: Any, model: Callable[[Any], Any], batch: int) -> Classify:
    """`model` gives the logits of a padded batch."""
    import torch

    @torch.inference_mode()
    def classify(texts: list[str]) -> list[list[float]]:
        return list(_outputs(tokenizer, model, batch, texts).softmax(-1).tolist())

    return classify


def sorted_transformers(weights: str, dtype: str, batch: int, device: str = "cpu") -> Classify:
    tokenizer, model = _stock(weights, dtype)
    model.to(device)
    return _by_length(tokenizer, lambda inputs: model(**inputs.to(device)).logits, batch)


def sorted_openvino(weights: str, batch: int, quantized: bool) -> Classify:
    """In the precision that it picks for the processor, or with 8-bit weights."""
    from optimum.intel import OVModelForSequenceClassification
    from transformers import AutoTokenizer

    model = OVModelForSequenceClassification.from_pretrained(
        weights, export=True, load_in_8bit=quantized, ov_config={"INFERENCE_NUM_THREADS": THREADS}
    )
    tokenizer = AutoTokenizer.from_pretrained(weights)
    return _by_length(tokenizer, lambda inputs: model(**inputs).logits, batch)


def original(weights: str, graph: str) -> Classify:
    """A stock export on ONNX Runtime, with each 1,024 texts padded to their longest."""
    import onnxruntime
    import torch

    tokenizer, model = _stock(weights, "float32")
    encode = functools.partial(tokenizer, padding=True, truncation=True, max_length=MAX_LENGTH)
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
