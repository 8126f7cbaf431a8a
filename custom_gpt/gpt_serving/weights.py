"""A checkpoint of either family, as the shared decoder reads it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt_serving.checkpoint import GPTCheckpoint
from gpt_serving.llama_checkpoint import LlamaCheckpoint, is_llama
from shared.kernels.operators import Affine
from shared.models.decoder import Decoder, build_decoder
from shared.models.spec import DecoderSpec, LayerWeights
from shared.runtime.device import Runtime

Checkpoint = GPTCheckpoint | LlamaCheckpoint

_LAYER_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


class GPTWeights:
    """Only the first `vocabulary` ids are embedded and scored."""

    def __init__(self, checkpoint: GPTCheckpoint, vocabulary: int) -> None:
        self._checkpoint, self._vocabulary, config = checkpoint, vocabulary, checkpoint.config
        self.spec = DecoderSpec(
            layers=config.n_layer,
            width=config.n_embd,
            heads=config.n_head,
            kv_heads=config.n_head,
            head_dim=config.n_embd // config.n_head,
            max_positions=config.block_size,
            epsilon=config.layer_norm_epsilon,
            activation=config.gelu,
        )

    def layers(self) -> Iterator[LayerWeights]:
        for number in range(self.spec.layers):
            parts: list[Any] = [self._checkpoint.layer(f"h.{number}.{p}") for p in _LAYER_PARTS]
            yield LayerWeights(*parts)

    def embeddings(self) -> tuple[Tensor, Tensor]:
        tensor = self._checkpoint.tensor
        return tensor("wte.weight")[: self._vocabulary], tensor("wpe.weight")

    def rotary_angles(self) -> None:
        return None

    def head(self) -> tuple[Affine, Tensor]:
        return self._checkpoint.layer("ln_f"), self._checkpoint.head()[: self._vocabulary]


def open_checkpoint(path: Path) -> Checkpoint:
    return LlamaCheckpoint(path) if is_llama(path) else GPTCheckpoint(path)


def load_decoder(checkpoint: Checkpoint, vocabulary: int, runtime: Runtime) -> Decoder:
    if isinstance(checkpoint, GPTCheckpoint):
        return build_decoder(GPTWeights(checkpoint, vocabulary), runtime, torch.float32)
    weights = checkpoint.weights(vocabulary)
    decoder = build_decoder(weights, runtime, checkpoint.embedding_dtype)
    weights.tensors.refuse_leftovers()
    return decoder
