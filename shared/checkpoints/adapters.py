"""An adapter and its base model as one whole model, with the config that then describes it."""

import re
from typing import Any

from loguru import logger

from shared.checkpoints import refusals
from shared.checkpoints.adapter_config import ADAPTER_CONFIG
from shared.checkpoints.contents import Contents
from shared.checkpoints.locating import locate
from shared.checkpoints.lora import TIED, merge_adapter
from shared.checkpoints.tensors import Converted, Tensors

# The last layer of transformers' sequence classifiers, with a row for each label.
_LABEL_LAYERS = ("classifier.out_proj", "classifier", "classification_head.out_proj", "score")
_LABEL_WEIGHTS = [f"{layer}.weight" for layer in _LABEL_LAYERS]
_EMBEDDINGS = ("word_embeddings.weight", "tok_embeddings.weight")  # BERT's and ModernBERT's
_CLASSIFIER = "ForSequenceClassification"


def read_adapter(contents: Contents) -> Converted:
    source, base, config = contents.source, contents.base, dict(contents.config)
    assert base
    source.file(ADAPTER_CONFIG)  # from the Hub, it has to lie beside the weights
    file = source.file(contents.file)
    if contents.kind == "classifier":
        _check_head(contents, Tensors.open(file))
    logger.info("Merging the adapter {} into {}", source, base)
    stored = Tensors.open(locate(base.root, base.revision) / base.prefix)
    tensors = merge_adapter(stored, file, model_type=config.get("model_type"))
    if contents.kind == "classifier":
        config = _with_its_labels(contents, stored, tensors)
    for head, embedding in TIED.items():
        if embedding in tensors:
            table = tensors.take(embedding)
            tied = contents.kind == "classifier" or table.equal(tensors.take(head))
            config |= {"vocab_size": len(table), "tie_word_embeddings": tied}
            tensors = tensors.without(head) if tied else tensors
    for name in tensors.names:
        if name.endswith(_EMBEDDINGS):  # it grows when tokens are added
            config["vocab_size"] = len(tensors.take(name))
    return Converted(tensors, config)


def _check_head(contents: Contents, adapter: Tensors) -> None:
    saves_one = any(f"base_model.model.{name}" in adapter for name in _LABEL_WEIGHTS)
    if not (saves_one or _architecture(contents).endswith(_CLASSIFIER)):
        what = f"an adapter with no classification head, and its base {contents.base} has none"
        advice = 'Train it with task_type="SEQ_CLS" in the LoraConfig, which saves the head'
        refusals.refuse(contents.source, "classifier", what, advice)


def _architecture(contents: Contents) -> str:
    assert contents.base
    return str((contents.base.json("config.json").get("architectures") or [""])[0])


def _with_its_labels(contents: Contents, base: Tensors, merged: Tensors) -> dict[str, Any]:
    """An adapter saves the head's weights, but neither the labels' number nor their names."""
    config, architecture = dict(contents.config), _architecture(contents)
    if (name := next((name for name in _LABEL_WEIGHTS if name in merged), None)) is None:
        return config
    head = merged.take(name)
    old_head = base.take(name) if name in base and architecture.endswith(_CLASSIFIER) else None
    saved = contents.source.json("config.json")
    saved = saved or (contents.run.json("config.json") if contents.run else {})
    # A saved config omits a default problem_type, so the base's must not be inherited.
    if saved or old_head is None or len(old_head) != len(head):
        config["problem_type"] = saved.get("problem_type")
    retrained = old_head is None or not head.equal(old_head)
    names = saved.get("id2label") or (None if retrained else config.get("id2label"))
    if not names or len(names) != len(head):
        logger.info("No config.json beside {} names its head's labels", contents.source)
        names = {str(number): f"LABEL_{number}" for number in range(len(head))}
    config.pop("num_labels", None)
    family = re.sub(r"For[A-Z].*|(LMHead)?Model$", "", architecture)
    return config | {
        "architectures": [family + _CLASSIFIER],
        "id2label": names,
        "label2id": {label: int(number) for number, label in names.items()},
    }
