"""The tensors of a ModernBERT classifier, with its config as transformers 4 or 5 writes it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from advert_classifier.checkpoint import ClassifierCheckpoint
from advert_classifier.weights import Head, head_dim_of
from shared.checkpoints.tensors import Tensors
from shared.errors import StartupError
from shared.kernels.operators import Affine
from shared.models.spec import LayerSpec, LayerWeights, in_rotary_pairs

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_PRETRAINING_ONLY = "decoder."


def _layer_types(config: Any) -> list[str]:
    if types := getattr(config, "layer_types", None):
        return list(types)
    every = config.global_attn_every_n_layers
    return [_LOCAL if number % every else _GLOBAL for number in range(config.num_hidden_layers)]


def _rope(config: Any, layer_type: str) -> dict[str, Any]:
    """Version 5's keys come first, since version 4 keeps them but adds its defaults beside them."""
    rope = dict((getattr(config, "rope_parameters", None) or {}).get(layer_type) or {})
    rope = rope or dict(getattr(config, "rope_scaling", None) or {})
    name = "global_rope_theta" if layer_type == _GLOBAL else "local_rope_theta"
    rope.setdefault("rope_theta", getattr(config, name, None))
    if rope["rope_theta"] is None and layer_type == _LOCAL:
        rope["rope_theta"] = _rope(config, _GLOBAL)["rope_theta"]
    return rope


def is_modernbert(config: Any) -> bool:
    """Whether our own layers compute all that the config asks for."""
    if config.model_type != "modernbert":
        return False
    types = set(_layer_types(config))
    ropes = (_rope(config, layer_type) for layer_type in types)
    return (
        config.hidden_activation == "gelu"
        and config.classifier_activation in ("gelu", "silu")
        and types <= {_GLOBAL, _LOCAL}
        and all(rope.get("rope_type", rope.get("type", "default")) == "default" for rope in ropes)
    )


class ModernBertWeights:
    """Float32 tensors. Layers are read one at a time, so that only their converted form stays."""

    positions = types = position_pad = None  # rotary embeddings give the positions

    def __init__(self, checkpoint: ClassifierCheckpoint) -> None:
        self._config = config = checkpoint.config
        self._longest = checkpoint.longest
        self._tensors = Tensors.open(checkpoint.folder).renamed(
            lambda name: None if name.startswith(_PRETRAINING_ONLY) else name
        )
        width, heads = config.hidden_size, config.num_attention_heads
        self.spec = LayerSpec(
            *(width, heads, heads, head_dim_of(config)),
            epsilon=config.norm_eps,
            activation="geglu",
            scaled_queries=True,
        )
        self.depth: int = config.num_hidden_layers
        if len(_layer_types(config)) != self.depth:
            raise StartupError(f"config.json's layer_types do not name its {self.depth} layers")
        self.head = Head(
            classifier=self._affine("classifier", True, config.num_labels, width),
            dense=self._affine("head.dense", config.classifier_bias, width, width),
            activation=config.classifier_activation,
            norm=self._norm("head.norm"),
            pooling=config.classifier_pooling,
        )
        embeddings = "model.embeddings.tok_embeddings.weight"
        self.words = self._tensors.take(embeddings, config.vocab_size, width)
        self.last_norm = self._norm("model.final_norm")

    def _affine(self, name: str, biased: bool, *shape: int) -> Affine:
        take = self._tensors.take
        return take(f"{name}.weight", *shape), take(f"{name}.bias", shape[0]) if biased else None

    def _norm(self, name: str) -> Affine:
        return self._affine(name, self._config.norm_bias, self.spec.width)

    def _window(self, layer_type: str) -> int | None:
        return self._config.local_attention // 2 if layer_type == _LOCAL else None

    def rotary_angles(self) -> dict[int | None, Tensor]:
        exponents = torch.arange(0, self.spec.head_dim, 2) / self.spec.head_dim
        positions = torch.arange(self._longest)[:, None]
        thetas = {kind: _rope(self._config, kind)["rope_theta"] for kind in (_GLOBAL, _LOCAL)}
        return {
            self._window(kind): positions * (1 / theta**exponents) for kind, theta in thetas.items()
        }

    def layers(self) -> Iterator[LayerWeights]:
        for number, layer_type in enumerate(_layer_types(self._config)):
            yield self._layer(number, self._window(layer_type))
        self._tensors.refuse_leftovers()

    def _for_attention(self, qkv: Tensor) -> Tensor:
        """A weight or a bias, with its queries scaled, and its queries and keys in pairs."""
        query, key, value = qkv.chunk(3)
        rotated = torch.cat([query * self.spec.head_dim**-0.5, key])
        return torch.cat([in_rotary_pairs(rotated, self.spec.head_dim), value])

    def _layer(self, number: int, window: int | None) -> LayerWeights:
        config, name = self._config, f"model.layers.{number}"
        width, inner = self.spec.width, config.intermediate_size
        qkv, bias = self._affine(f"{name}.attn.Wqkv", config.attention_bias, 3 * width, width)
        bias = None if bias is None else self._for_attention(bias)
        return LayerWeights(
            attention_norm=self._norm(f"{name}.attn_norm" if number else "model.embeddings.norm"),
            qkv_proj=(self._for_attention(qkv), bias),
            o_proj=self._affine(f"{name}.attn.Wo", config.attention_bias, width, width),
            mlp_norm=self._norm(f"{name}.mlp_norm"),
            up_proj=self._affine(f"{name}.mlp.Wi", config.mlp_bias, 2 * inner, width),
            down_proj=self._affine(f"{name}.mlp.Wo", config.mlp_bias, width, inner),
            rotary=True,
            window=window,
            norms_embeddings=number == 0,
        )
