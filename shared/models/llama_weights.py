"""A Llama-family checkpoint, read without transformers, as the shared decoder takes it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.refusals import LLAMA_MODELS
from shared.checkpoints.tensors import Tensors
from shared.errors import StartupError
from shared.kernels.operators import Affine
from shared.models.spec import DecoderSpec, LayerWeights, in_rotary_pairs

EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

_DEFAULT_THETA = dict.fromkeys(LLAMA_MODELS, 1e4) | {"smollm3": 2e6}
_MISTRAL_WINDOW = 4096  # where its config does not mention one
_EXTRAS = ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config")


def _rope(config: ConfigFile) -> dict[str, Any]:
    """transformers 5 nests what 4 kept in rope_theta and rope_scaling."""
    values = config.values
    rope = {"rope_theta": values.get("rope_theta", _DEFAULT_THETA[values["model_type"]])}
    rope |= values.get("rope_scaling", {}) | values.get("rope_parameters", {})
    return {"rope_type": rope.get("type", "default")} | rope


def unsupported(config: ConfigFile) -> str | None:
    """The first setting that this module does not compute, with its value."""
    values = config.values
    if values.get("model_type") not in LLAMA_MODELS:
        return f"model_type {values.get('model_type')}"
    if extra := next(filter(values.get, _EXTRAS), None):
        return extra
    rope = _rope(config)
    for name, found, computed in (
        ("hidden_act", values.get("hidden_act", "silu"), ("silu",)),
        ("rope_type", rope["rope_type"], ("default", "llama3")),
        ("partial_rotary_factor", (values | rope).get("partial_rotary_factor", 1), (1,)),
    ):
        if found not in computed:
            return f"{name} {found}"
    return None


def max_positions(config: ConfigFile) -> int:
    """A text no longer than Mistral's sliding window is attended to whole, as the decoder does."""
    longest = config.size("max_position_embeddings", 2048)
    if config.values["model_type"] != "mistral":
        return longest
    slides = config.stored.get("sliding_window", _MISTRAL_WINDOW) is not None
    return min(longest, config.size("sliding_window", _MISTRAL_WINDOW)) if slides else longest


def _is_tied(config: ConfigFile, tensors: Tensors) -> bool:
    """A head that was trained apart from the embedding stays separate, whatever the config says."""
    if not config.values.get("tie_word_embeddings", config.values["model_type"] == "smollm3"):
        return False
    return _HEAD not in tensors or tensors.take(_HEAD).equal(tensors.take(EMBEDDINGS))


class LlamaWeights:
    """Only the first `vocabulary` ids are embedded and scored, at no more than `positions`."""

    def __init__(
        self, config: ConfigFile, tensors: Tensors, vocabulary: int, positions: int
    ) -> None:
        self._config, self._vocabulary = config, vocabulary
        self._kind, self._tied = config.text("model_type"), _is_tied(config, tensors)
        unused = ("inv_freq", _HEAD) if self._tied else ("inv_freq",)
        self.tensors = tensors.renamed(lambda name: None if name.endswith(unused) else name)
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.spec = DecoderSpec(
            layers=config.size("num_hidden_layers"),
            width=width,
            heads=heads,
            kv_heads=config.size("num_key_value_heads", heads),
            head_dim=config.size("head_dim", 128 if self._kind == "qwen3" else width // heads),
            max_positions=min(max_positions(config), positions),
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
        return self._table(EMBEDDINGS), None

    def head(self) -> tuple[Affine, Tensor]:
        gain = self.tensors.take("model.norm.weight", self.spec.width)
        return (gain, None), self._table(EMBEDDINGS if self._tied else _HEAD)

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
        def take(name: str, *shape: int, part: str = "weight") -> Tensor:
            return self.tensors.take(f"model.layers.{number}.{name}.{part}", *shape)

        width, head, heads = self.spec.width, self.spec.head_dim, self.spec.heads
        inner = self._config.size("intermediate_size")
        counts = {"q": heads, "k": self.spec.kv_heads}

        def qkv(part: str, *inputs: int) -> Tensor:
            query, key, value = (
                take(f"self_attn.{name}_proj", count * head, *inputs, part=part)
                for name, count in (counts | {"v": counts["k"]}).items()
            )
            return torch.cat([in_rotary_pairs(query, head), in_rotary_pairs(key, head), value])

        head_gains = None
        if self._kind == "qwen3":
            gains = {n: in_rotary_pairs(take(f"self_attn.{n}_norm", head), head) for n in counts}
            head_gains = torch.cat([gains[n].expand(count, -1) for n, count in counts.items()])
        gate_and_up = [take(f"mlp.{name}_proj", inner, width) for name in ("gate", "up")]
        return LayerWeights(
            attention_norm=(take("input_layernorm", width), None),
            qkv_proj=(qkv("weight", width), qkv("bias") if self._kind == "qwen2" else None),
            o_proj=(take("self_attn.o_proj", width, heads * head), None),
            mlp_norm=(take("post_attention_layernorm", width), None),
            up_proj=(torch.cat(gate_and_up), None),
            down_proj=(take("mlp.down_proj", width, inner), None),
            rotary=self._is_rotary(number),
            qk_norm=head_gains,
        )
