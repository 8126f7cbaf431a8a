"""An adapter and its base model as one whole model, with the config that then describes it."""

import re
from typing import Any

from loguru import logger

from shared.checkpoint import Tensors, locate
from shared.finetunes import refusals
from shared.finetunes.adapter_config import ADAPTER_CONFIG
from shared.finetunes.contents import Contents
from shared.finetunes.converted import Converted
from shared.finetunes.lora import TIED, merge_adapter

# The last layer of transformers' sequence classifiers, with a row for each label.
_LABEL_LAYERS = ("classifier.out_proj", "classifier", "classification_head.out_proj", "score")


def read_adapter(contents: Contents) -> Converted:
    source, base, config = contents.source, contents.base, dict(contents.config)
    assert base
    source.file(ADAPTER_CONFIG)  # from the Hub, it has to lie beside the weights
    file = source.file(contents.file)
    if contents.kind == "classifier":
        config = _with_its_head(contents, Tensors.open(file))
    logger.info("Merging the adapter {} into {}", source, base)
    stored = Tensors.open(locate(base.root, base.revision))
    tensors = merge_adapter(stored, file, conv1d=config.get("model_type") == "gpt2")
    for head, embedding in TIED.items():
        if embedding in tensors:
            table = tensors.take(embedding)
            tied = contents.kind == "classifier" or table.equal(tensors.take(head))
            config |= {"vocab_size": len(table), "tie_word_embeddings": tied}
            tensors = tensors.without(head) if tied else tensors
    for name in tensors.names:
        if name.endswith("word_embeddings.weight"):  # it grows when tokens are added
            config["vocab_size"] = len(tensors.take(name))
    return Converted(tensors, config)


def _with_its_head(contents: Contents, adapter: Tensors) -> dict[str, Any]:
    """An adapter saves the head's weights, but neither the labels' number nor their names."""
    assert contents.base
    config = dict(contents.config)
    (architecture, *_) = contents.base.json("config.json").get("architectures") or [""]
    base_classifies = architecture.endswith("ForSequenceClassification")
    names = (f"base_model.model.{layer}.weight" for layer in _LABEL_LAYERS)
    if (head := next((name for name in names if name in adapter), None)) is None:
        if base_classifies:
            return config
        what = f"an adapter with no classification head, and its base {contents.base} has none"
        advice = 'Train it with task_type="SEQ_CLS" in the LoraConfig, which saves the head'
        refusals.refuse(contents.source, "classifier", what, advice)
    count = len(adapter.take(head))
    named = (config if base_classifies else contents.source.json("config.json")).get("id2label")
    if len(named or ()) != count:
        config["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
    config["label2id"] = {label: int(number) for number, label in config["id2label"].items()}
    config.pop("num_labels", None)
    family = re.sub(r"For[A-Z].*|(LMHead)?Model$", "", architecture)
    return config | {"architectures": [f"{family}ForSequenceClassification"]}
