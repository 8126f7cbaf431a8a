"""What a checkpoint's config and tokenizer say, whichever back end runs it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from loguru import logger

from advert_classifier.tokens import ClassifierTokenizer, Text, Tokens
from shared.checkpoints.tensors import has_weights
from shared.checkpoints.transformers_models import pretrained_config
from shared.finetunes.preparing import loadable

FUNCTIONS = ("softmax", "sigmoid", "none")
# Where Optimum puts its graphs, the most exact first.
OPTIMUM_GRAPHS = tuple(
    f"{folder}model{variant}.onnx"
    for variant in ("", "_optimized", "_quantized")
    for folder in ("", "onnx/")
)
GRAPH_FOLDER = "graph"  # the container's downloader skips any path with "onnx" in it

_DEFAULT_LONGEST = 512
# As in RoBERTa, these number their positions from just after the padding's id.
_LIKE_ROBERTA = "camembert data2vec-text esm ibert longformer luke mpnet xmod".split()  # noqa: SIM905
# Varied texts for warming up, and for checking that a graph agrees with the weights.
_PROBES = (
    Text("Apply now"),
    Text("We offer a great salary, and a friendly team."),
    Text("You must know Python and SQL, and have 3 years of experience."),
    Text("Sehr gute Kenntnisse in der Buchhaltung; une expérience en vente est un atout."),
    Text("Night shifts are hard, dull and poorly paid."),
    Text("Which skills are needed?", "Welding, and reading technical drawings."),
    Text("The engineer plans, builds and tests the systems that our customers rely on. " * 4),
)


def _download_graphs(repo: str, revision: str) -> None:
    patterns = [f"{GRAPH_FOLDER}/*", "model.onnx*", "onnx/model.onnx*"]
    try:
        snapshot_download(repo, revision=revision, allow_patterns=patterns)
    except Exception as error:
        logger.warning("The Hub gave no graph for {}: {}", repo, error)


def _default_function(config: Any) -> str:
    if config.problem_type == "regression":
        return "none"
    independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if independent else "softmax"


def _longest(config: Any, tokenizer: ClassifierTokenizer) -> int:
    positions = getattr(config, "max_position_embeddings", 0)
    if "roberta" in config.model_type or config.model_type in _LIKE_ROBERTA:
        positions -= config.pad_token_id + 1
    return int(
        min(tokenizer.pretrained.model_max_length, positions if positions > 0 else _DEFAULT_LONGEST)
    )


@dataclass(frozen=True)
class ClassifierCheckpoint:
    folder: Path
    config: Any
    tokenizer: ClassifierTokenizer
    labels: tuple[str, ...]
    function: str  # that turns logits into scores, unless a request names another
    longest: int  # tokens in one pass

    @classmethod
    def open(cls, source: str, *, with_graph: bool = False) -> "ClassifierCheckpoint":
        folder = loadable(os.fspath(source), "classifier")
        downloaded = not os.path.exists(source or ".") and folder.parent.name == "snapshots"
        if downloaded and (with_graph or not has_weights(folder)):
            _download_graphs(source, revision=folder.name)
        config = pretrained_config(folder)
        tokenizer = ClassifierTokenizer(folder, getattr(config, "vocab_size", None))
        labels = tuple(str(name) for _, name in sorted(config.id2label.items()))
        function, longest = _default_function(config), _longest(config, tokenizer)
        return cls(folder, config, tokenizer, labels, function, longest)

    @property
    def optimum_graphs(self) -> list[Path]:
        return [self.folder / name for name in OPTIMUM_GRAPHS if (self.folder / name).exists()]

    @property
    def is_graph_only(self) -> bool:
        """Optimum's exports come without the weights."""
        return bool(self.optimum_graphs) and not has_weights(self.folder)

    @property
    def pad_id(self) -> int:
        return self.tokenizer.pretrained.pad_token_id or 0

    def padding_allowed(self, on_gpu: bool) -> int:
        """How many padding tokens cost as much as one more call, or 0 if padding moves scores."""
        pretrained = self.tokenizer.pretrained
        harmless = (
            pretrained.padding_side == "right"
            and "attention_mask" in pretrained.model_input_names
            and getattr(self.config, "pad_token_id", None) == self.pad_id
        )
        return (4096 if on_gpu else 48) if harmless else 0

    def probes(self) -> list[Tokens]:
        tokens = self.tokenizer.encode(_PROBES, min(self.longest, 128))
        return sorted(tokens, key=lambda text: text.length)
