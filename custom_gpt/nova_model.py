"""A trainable GPT with nanoGPT's tensor names, and its transformers wrapper."""

import dataclasses
import os
from typing import Any

import torch
import torch.nn.functional as F
from gpt_serving.checkpoint import GPTCheckpoint
from gpt_serving.config import MODEL_TYPE, SPELLINGS, GPTConfig
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from shared.finetunes.preparing import loadable

__all__ = ["GPT", "CustomGPTConfig", "GPTConfig", "HuggingFaceGPT"]

_INIT_STD = 0.02


def _norm(config: GPTConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.n_embd, config.layer_norm_epsilon, bias=config.bias)


class _Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.heads = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, config.bias)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.c_attn(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class _FeedForward(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, config.inner_width, config.bias)
        self.gelu = nn.GELU("tanh" if config.gelu == "tanh" else "none")
        self.c_proj = nn.Linear(config.inner_width, config.n_embd, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.gelu(self.c_fc(x)))


class _Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.ln_1, self.attn = _norm(config), _Attention(config)
        self.ln_2, self.mlp = _norm(config), _FeedForward(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class _Transformer(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd)
        self.h = nn.ModuleList(_Block(config) for _ in range(config.n_layer))
        self.ln_f = _norm(config)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.wte(ids) + self.wpe.weight[: ids.shape[1]]
        for block in self.h:
            x = block(x)
        return self.ln_f(x)


class GPT(nn.Module):
    """`config` is a GPTConfig, a CustomGPTConfig, or any object with their attributes."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config = GPTConfig.from_attributes(config)
        self.transformer = _Transformer(config)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.transformer.wte.weight
        for name, parameter in self.named_parameters():
            if name.endswith(".bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 2:
                # Each layer adds twice to the residual stream, whose variance should not grow.
                additions = 2 * config.n_layer if ".c_proj." in name else 1
                nn.init.normal_(parameter, std=_INIT_STD / additions**0.5)

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Logits and loss. `targets` come already shifted, and negative ones are skipped."""
        if idx.shape[1] > self.config.block_size:
            raise ValueError(f"{idx.shape[1]} tokens exceed the block of {self.config.block_size}")
        logits = self.lm_head(self.transformer(idx))
        if targets is None:
            return logits, None
        wanted = targets.flatten().clamp_min(-1)
        return logits, F.cross_entropy(logits.flatten(0, 1).float(), wanted, ignore_index=-1)


class CustomGPTConfig(PretrainedConfig):
    """Takes GPTConfig's settings, under nanoGPT's names or GPT-2's. The width is `hidden_size`."""

    model_type = MODEL_TYPE

    def __init__(
        self,
        vocab_size: int | None = None,
        n_layer: int | None = None,
        n_head: int | None = None,
        hidden_size: int | None = None,
        block_size: int | None = None,
        **more: Any,
    ) -> None:
        more |= {"vocab_size": vocab_size, "n_layer": n_layer, "n_head": n_head}
        more |= {"hidden_size": hidden_size, "block_size": block_size}
        settings = {}
        for field in dataclasses.fields(GPTConfig):
            given = [more.pop(key, None) for key in SPELLINGS.get(field.name, (field.name,))]
            settings[field.name] = next((one for one in given if one is not None), field.default)
        super().__init__(**more)
        for name, value in settings.items():
            setattr(self, name, value)

    @property
    def n_embd(self) -> int:
        return self.hidden_size

    @n_embd.setter
    def n_embd(self, width: int) -> None:
        self.hidden_size = width


class HuggingFaceGPT(PreTrainedModel):
    config_class = CustomGPTConfig
    base_model_prefix = "transformer"

    def __init__(self, config: CustomGPTConfig) -> None:
        super().__init__(config)
        self.transformer = GPT(config)
        if config.tie_word_embeddings:
            head, embedding = "transformer.lm_head.weight", "transformer.transformer.wte.weight"
            self._tied_weights_keys = {head: embedding}
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """`GPT` has initialised its own weights, and transformers must leave them alone."""

    def get_input_embeddings(self) -> nn.Module:
        return self.transformer.transformer.wte

    def get_output_embeddings(self) -> nn.Module:
        return self.transformer.lm_head

    def forward(
        self, input_ids: Tensor, labels: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> CausalLMOutput:
        """`labels` are GPT's targets, already shifted. Padding must be on the right."""
        if attention_mask is not None and (attention_mask.int().diff() > 0).any():
            raise ValueError("attention_mask may pad on the right only")
        logits, loss = self.transformer(input_ids, labels)
        return CausalLMOutput(loss=loss, logits=logits)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        dtype: torch.dtype = torch.float32,
        torch_dtype: torch.dtype | None = None,
    ) -> "HuggingFaceGPT":
        """Load any checkpoint that the endpoint serves, as strictly."""
        checkpoint = GPTCheckpoint(loadable(os.fspath(source), "gpt", revision))
        with torch.device("meta"):
            model = cls(CustomGPTConfig(**dataclasses.asdict(checkpoint.config)))
        # The checkpoint is known to be whole: all that it can lack is the tied head.
        model.load_state_dict(checkpoint.state_dict(), strict=False, assign=True)
        if checkpoint.config.tie_word_embeddings:
            model.transformer.lm_head.weight = model.transformer.transformer.wte.weight
        return model.to(torch_dtype or dtype).eval()
