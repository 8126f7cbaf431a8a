"""Read Whisper's layers from a checkpoint, fused as every back end wants them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shared.checkpoints.tensors import Tensors
from shared.models.spec import Biased, CrossWeights, DecoderSpec, LayerWeights, stacked
from shared.models.whisper.config import Stack, WhisperConfig


class WhisperWeights:
    """Queries are already scaled, so attention over them uses a scale of 1."""

    def __init__(self, tensors: Tensors, config: WhisperConfig) -> None:
        self.tensors, self.config = tensors, config
        self.spec = DecoderSpec(
            layers=config.decoder.layers,
            width=config.width,
            heads=config.decoder.heads,
            kv_heads=config.decoder.heads,
            head_dim=config.width // config.decoder.heads,
            max_positions=config.text_positions,
            encoder_positions=config.audio_positions,
            scaled_queries=True,
        )

    def pair(self, name: str, *shape: int) -> Biased:
        take = self.tensors.take
        return take(f"{name}.weight", *shape), take(f"{name}.bias", shape[0])

    def norm(self, name: str) -> Biased:
        return self.pair(name, self.config.width)

    def _square(self, name: str) -> Biased:
        return self.pair(name, self.config.width, self.config.width)

    def _query(self, attention: str, stack: Stack) -> Biased:
        weight, bias = self._square(f"{attention}.q_proj")
        scale = (self.config.width // stack.heads) ** -0.5
        return weight * scale, bias * scale

    def _keys_and_values(self, attention: str) -> list[Biased]:
        width = self.config.width
        keys = self.tensors.take(f"{attention}.k_proj.weight", width, width), torch.zeros(width)
        return [keys, self._square(f"{attention}.v_proj")]

    def stack(self, side: str, stack: Stack) -> Iterator[LayerWeights]:
        width = self.config.width
        for number in range(stack.layers):
            layer = f"{side}.layers.{number}"
            own = f"{layer}.self_attn"
            yield LayerWeights(
                self.norm(f"{own}_layer_norm"),
                stacked([self._query(own, stack), *self._keys_and_values(own)]),
                self._square(f"{own}.out_proj"),
                self.norm(f"{layer}.final_layer_norm"),
                self.pair(f"{layer}.fc1", stack.inner_width, width),
                self.pair(f"{layer}.fc2", width, stack.inner_width),
            )

    def layers(self) -> Iterator[LayerWeights]:
        for number, layer in enumerate(self.stack("decoder", self.config.decoder)):
            cross = f"decoder.layers.{number}.encoder_attn"
            query = self._query(cross, self.config.decoder)
            norm, output = self.norm(f"{cross}_layer_norm"), self._square(f"{cross}.out_proj")
            kv_proj = stacked(self._keys_and_values(cross))
            yield replace(layer, cross=CrossWeights(norm, query, kv_proj, output))

    def embeddings(self) -> tuple[Tensor, Tensor]:
        """Of tokens, and of their positions."""
        config, take = self.config, self.tensors.take
        return (
            take("decoder.embed_tokens.weight", config.vocabulary, config.width),
            take("decoder.embed_positions.weight", config.text_positions, config.width),
        )

    def rotary_angles(self) -> None:
        return None

    def head(self) -> tuple[Biased, Tensor]:
        name = "proj_out" if "proj_out.weight" in self.tensors else "decoder.embed_tokens"
        matrix = self.tensors.take(f"{name}.weight", self.config.vocabulary, self.config.width)
        return self.norm("decoder.layer_norm"), matrix
