"""The tensors of BERT, DistilBERT, RoBERTa and XLM-RoBERTa classifiers, in one common form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from advert_classifier.checkpoint import ClassifierCheckpoint
from shared.checkpoints.tensors import Tensors, modern_name
from shared.errors import StartupError
from shared.kernels.operators import Affine
from shared.models.spec import Biased, LayerSpec, LayerWeights, stacked


@dataclass(frozen=True, kw_only=True)
class Head:
    """What turns a text's rows into its logits, in the order of its steps."""

    pooling: Literal["cls", "mean"] = "cls"
    dense: Affine
    activation: str  # a function of torch.nn.functional
    norm: Affine | None = None
    classifier: Affine


@dataclass(frozen=True)
class _Names:
    base: str
    layers: str
    parts: tuple[str, ...]  # query, key, value, output, its norm, the MLP's two layers, its norm
    head: tuple[str, str]


_BERT_PARTS = (
    *(f"attention.self.{part}" for part in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_PARTS = (
    *(f"attention.{part}_lin" for part in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_ROBERTA = _Names(
    "roberta", "encoder.layer", _BERT_PARTS, ("classifier.dense", "classifier.out_proj")
)
_NAMES = {
    "bert": _Names("bert", "encoder.layer", _BERT_PARTS, ("bert.pooler.dense", "classifier")),
    "distilbert": _Names(
        "distilbert", "transformer.layer", _DISTILBERT_PARTS, ("pre_classifier", "classifier")
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
# Buffers, and what pre-training leaves behind.
_UNUSED = re.compile(r"(cls\.|lm_head\.|vocab_|roberta\.pooler\.).*|.*\.(position|token_type)_ids")


def is_bert_family(config: Any) -> bool:
    """Whether our own layers compute all that the config asks for."""
    activation = "activation" if config.model_type == "distilbert" else "hidden_act"
    return (
        config.model_type in _NAMES
        and getattr(config, activation) == "gelu"
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
        and not getattr(config, "is_decoder", False)
    )


def head_dim_of(config: Any) -> int:
    heads = config.num_attention_heads
    if config.hidden_size % heads:
        raise StartupError(f"config.json's {heads} heads do not divide its width")
    return int(config.hidden_size // heads)


class BertWeights:
    """Float32 tensors. Layers are read one at a time, so that only their converted form stays."""

    def __init__(self, checkpoint: ClassifierCheckpoint) -> None:
        config = checkpoint.config
        self._names = names = _NAMES[config.model_type]
        self._tensors = Tensors.open(checkpoint.folder).renamed(
            lambda name: None if _UNUSED.fullmatch(name) else modern_name(name)
        )
        distilled = config.model_type == "distilbert"
        self.width: int = config.hidden_size
        heads: int = config.num_attention_heads
        self.depth: int = config.num_hidden_layers
        self.spec = LayerSpec(
            *(self.width, heads, heads, head_dim_of(config)),
            post_norm=True,
            epsilon=1e-12 if distilled else config.layer_norm_eps,
            scaled_queries=True,
        )
        # RoBERTa numbers the tokens that are not padding, from just after the padding's id.
        self.position_pad: int | None = config.pad_token_id if names is _ROBERTA else None
        self._inner: int = config.hidden_dim if distilled else config.intermediate_size

        self.head = Head(
            classifier=self._affine(names.head[1], config.num_labels, self.width),
            dense=self._affine(names.head[0], self.width, self.width),
            activation="relu" if distilled else "tanh",
        )
        self.words = self._table("word", config.vocab_size)
        self.positions = self._table("position", config.max_position_embeddings)
        self.types = None if distilled else self._table("token_type", config.type_vocab_size)
        if self.types is not None and len(self.types) == 1:
            self.positions, self.types = self.positions + self.types, None
        self.last_norm = self._norm_before(self.depth)

    def _table(self, kind: str, rows: int) -> Tensor:
        name = f"{self._names.base}.embeddings.{kind}_embeddings.weight"
        return self._tensors.take(name, rows, self.width)

    def _affine(self, name: str, *shape: int) -> Biased:
        take = self._tensors.take
        return take(f"{name}.weight", *shape), take(f"{name}.bias", shape[0])

    def _part(self, layer: int, part: str, *shape: int) -> Biased:
        return self._affine(f"{self._names.base}.{self._names.layers}.{layer}.{part}", *shape)

    def _norm_before(self, layer: int) -> Biased:
        if layer:
            return self._part(layer - 1, self._names.parts[-1], self.width)
        return self._affine(f"{self._names.base}.embeddings.LayerNorm", self.width)

    def rotary_angles(self) -> dict[int | None, Tensor]:
        """[positions, head_dim / 2], by the window of the layers that use them."""
        return {}

    def layers(self, *, scaled: bool = True) -> Iterator[LayerWeights]:
        """With `scaled`, the queries' weights hold attention's scale."""
        width, inner, scale = self.width, self._inner, self.spec.head_dim**-0.5
        shapes = [*[(width, width)] * 4, (width,), (inner, width), (width, inner)]
        for number in range(self.depth):
            parts = zip(self._names.parts, shapes, strict=False)
            query, key, value, output, norm, up, down = (
                self._part(number, part, *shape) for part, shape in parts
            )
            if scaled:
                # A key's bias adds the same to all of a query's scores, and only costs precision.
                query, key = (query[0] * scale, query[1] * scale), (key[0], torch.zeros(width))
            qkv = stacked([query, key, value])
            yield LayerWeights(self._norm_before(number), qkv, output, norm, up, down)
        self._tensors.refuse_leftovers()
