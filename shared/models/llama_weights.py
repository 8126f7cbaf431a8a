"""A Llama-family checkpoint, read without transformers, as the shared decoder takes it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.tensors import Tensors
from shared.errors import StartupError
from shared.kernels.operators import Affine
from shared.models.spec import DecoderSpec, LayerWeights

_DEFAULT_THETA = {"llama": 1e4, "qwen3": 1e4, "smollm3": 2e6}
_MOST_POSITIONS = 8192  # more than the limits on a request allow
_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _rope(config: ConfigFile) -> dict[str, Any]:
    """transformers 5 nests what 4 kept in rope_theta and rope_scaling."""
    values = config.values
    rope = {"rope_theta": values.get("rope_theta", _DEFAULT_THETA[values["model_type"]])}
    rope |= values.get("rope_scaling", {}) | values.get("rope_parameters", {})
    return {"rope_type": rope.get("type", "default")} | rope


def is_plain_llama(config: ConfigFile) -> bool:
    """Whether this module computes all that the config asks for."""
    values = config.values
    extras = ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config")
    return (
        values.get("model_type") in _DEFAULT_THETA
        and values.get("hidden_act", "silu") == "silu"
        and not any(values.get(name) for name in extras)
        and _rope(config)["rope_type"] in ("default", "llama3")
    )


class LlamaWeights:
    """Only the first `vocabulary` ids are embedded and scored."""

    def __init__(self, config: ConfigFile, tensors: Tensors, vocabulary: int) -> None:
        self._config, self._vocabulary = config, vocabulary
        self._kind = config.text("model_type")
        self._tied = config.values.get("tie_word_embeddings", self._kind == "smollm3")
        unused = ("inv_freq", _HEAD) if self._tied else ("inv_freq",)
        self.tensors = tensors.renamed(lambda name: None if name.endswith(unused) else name)
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.spec = DecoderSpec(
            layers=config.size("num_hidden_layers"),
            width=width,
            heads=heads,
            kv_heads=config.size("num_key_value_heads", heads),
            head_dim=config.size("head_dim", 128 if self._kind == "qwen3" else width // heads),
            max_positions=min(config.size("max_position_embeddings", 2048), _MOST_POSITIONS),
            norm="rms",
            epsilon=config.values.get("rms_norm_eps", 1e-6),
            activation="swiglu",
        )

    def rotary_angles(self) -> Tensor:
        rope, width = _rope(self._config), self.spec.head_dim
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width)
        if rope["rope_type"] == "llama3":
            cycles = rope["original_max_position_embeddings"] * frequencies / math.tau
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            smooth = ((cycles - low) / (high - low)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / rope["factor"], frequencies, smooth)
        return torch.arange(self.spec.max_positions)[:, None] * frequencies

    def embeddings(self) -> tuple[Tensor, None]:
        return self._table(_EMBEDDINGS), None

    def head(self) -> tuple[Affine, Tensor]:
        gain = self.tensors.take("model.norm.weight", self.spec.width)
        return (gain, None), self._table(_EMBEDDINGS if self._tied else _HEAD)

    def _table(self, name: str) -> Tensor:
        table = self.tensors.take(name)
        if table.shape[1:] != (self.spec.width,) or len(table) < self._vocabulary:
            raise StartupError(
                f"{self.tensors.origin}: the tensor {name} has shape {list(table.shape)}, "
                f"but the tokenizer and config need {[self._vocabulary, self.spec.width]}"
            )
        return table[: self._vocabulary]

    def layers(self) -> Iterator[LayerWeights]:
        return map(self._layer, range(self.spec.layers))

    def _is_rotary(self, number: int) -> bool:
        if self._kind != "smollm3":
            return True
        if flags := self._config.values.get("no_rope_layers"):
            return bool(flags[number])  # despite the name, 1 means that the layer rotates
        return bool((number + 1) % self._config.size("no_rope_layer_interval", 4))

    def _layer(self, number: int) -> LayerWeights:
        def take(name: str, *shape: int) -> Tensor:
            return self.tensors.take(f"model.layers.{number}.{name}.weight", *shape)

        def paired(rows: Tensor) -> Tensor:
            """Put the two values of a head that rotate together side by side."""
            return rows.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)

        width, head, heads = self.spec.width, self.spec.head_dim, self.spec.heads
        inner = self._config.size("intermediate_size")
        counts = {"q": heads, "k": self.spec.kv_heads}
        qk = [
            paired(take(f"self_attn.{n}_proj", count * head, width)) for n, count in counts.items()
        ]
        head_gains = None
        if self._kind == "qwen3":
            gains = {n: paired(take(f"self_attn.{n}_norm", head)) for n in counts}
            head_gains = torch.cat([gains[n].expand(count, -1) for n, count in counts.items()])
        v_proj = take("self_attn.v_proj", counts["k"] * head, width)
        gate_and_up = [take(f"mlp.{name}_proj", inner, width) for name in ("gate", "up")]
        return LayerWeights(
            attention_norm=(take("input_layernorm", width), None),
            qkv_proj=(torch.cat([*qk, v_proj]), None),
            o_proj=(take("self_attn.o_proj", width, heads * head), None),
            mlp_norm=(take("post_attention_layernorm", width), None),
            up_proj=(torch.cat(gate_and_up), None),
            down_proj=(take("mlp.down_proj", width, inner), None),
            rotary=self._is_rotary(number),
            qk_norm=head_gains,
        )
