"""A GPT's architecture, read from whichever trainer's settings describe it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from shared import values
from shared.errors import StartupError

MODEL_TYPE = "custom_gpt"

# Where one setting has several spellings, the first one present wins.
SPELLINGS = {
    "vocab_size": ("vocab_size",),
    "n_layer": ("n_layer", "num_hidden_layers"),
    "n_head": ("n_head", "num_attention_heads"),
    "n_embd": ("hidden_size", "n_embd"),
    "block_size": ("block_size", "n_positions", "n_ctx", "max_position_embeddings"),
    "n_inner": ("n_inner",),
}
_GELUS = {"gelu": "exact", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}


@dataclass(frozen=True)
class GPTConfig:
    block_size: int = 1024
    vocab_size: int = 50304
    n_layer: int = 24
    n_head: int = 16
    n_embd: int = 1024
    n_inner: int | None = None  # four times n_embd
    bias: bool = True
    gelu: Literal["exact", "tanh"] = "tanh"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise ValueError(f"n_head ({self.n_head}) must divide the width ({self.n_embd})")

    @classmethod
    def from_attributes(cls, other: Any) -> "GPTConfig":
        """From any object that has some of these attributes."""
        names = (field.name for field in fields(cls))
        return cls(**{name: getattr(other, name) for name in names if hasattr(other, name)})

    @property
    def inner_width(self) -> int:
        return self.n_inner or 4 * self.n_embd

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, by its name inside `GPT.transformer`, and the head if it is separate."""
        width, inner = self.n_embd, self.inner_width
        block = {
            "ln_1": (width,),
            "attn.c_attn": (3 * width, width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (inner, width),
            "mlp.c_proj": (width, inner),
        }
        layers = {f"h.{n}.{part}": block[part] for n in range(self.n_layer) for part in block}
        shapes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocab_size, width),
            "wpe.weight": (self.block_size, width),
        }
        for name, shape in (layers | {"ln_f": (width,)}).items():
            shapes[f"{name}.weight"] = shape
            if self.bias:
                shapes[f"{name}.bias"] = shape[:1]
        if not self.tie_word_embeddings:
            shapes["lm_head.weight"] = shapes["wte.weight"]
        return shapes


def read_config(origin: str, stated: Mapping[str, Any], inferred: Mapping[str, Any]) -> GPTConfig:
    """`stated` is what the files say. `inferred`, from the tensors' shapes, fills its gaps."""
    try:
        settings = {**inferred, **_type_defaults(stated), **_parse_stated(stated)}
        if "n_head" not in settings:
            raise StartupError(
                f"{origin} does not say how many attention heads it has, and its tensors cannot "
                'show it. Put a config.json beside it, such as {"n_head": 12}'
            )
        return GPTConfig(**settings)
    except ValueError as error:
        raise StartupError(f"The config of {origin} is wrong: {error}") from None


def _type_defaults(stated: Mapping[str, Any]) -> dict[str, Any]:
    """What a setting's absence means in a config.json that names its model type."""
    if stated.get("model_type") is None:
        return {}
    if values.to_choice("model_type", stated["model_type"], (MODEL_TYPE, "gpt2")) == MODEL_TYPE:
        # Its activation_function was inherited from GPT-2's config, and never used.
        return {name: getattr(GPTConfig, name) for name in SPELLINGS}
    activation = stated.get("activation_function", "gelu_new")
    gelu = _GELUS[values.to_choice("activation_function", activation, list(_GELUS))]
    return {"vocab_size": 50257, "n_layer": 12, "n_head": 12, "n_embd": 768, "gelu": gelu}


def _parse_stated(stated: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in stated.items() if value is not None}
    settings: dict[str, Any] = {}
    for name, spellings in SPELLINGS.items():
        if key := next((key for key in spellings if key in given), None):
            settings[name] = values.to_integer(
                key, given[key], 1, 1024 if name == "n_layer" else 2**24
            )
    if "bias" in given:
        settings["bias"] = values.to_flag("bias", given["bias"])
    if "gelu" in given:
        settings["gelu"] = values.to_choice("gelu", given["gelu"], ("exact", "tanh"))
    if (epsilon := given.get("layer_norm_epsilon")) is not None:
        settings["layer_norm_epsilon"] = values.to_number("layer_norm_epsilon", epsilon, 0, 1)
    # A head that differs from the embedding stays separate, whatever the config says.
    if given.get("tie_word_embeddings") is False:
        settings["tie_word_embeddings"] = False
    return settings
