"""wav2vec2 with a CTC head, as XLS-R and MMS are too. A batch's clips lie end to end."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.audio.decode import Samples
from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.feature_settings import read_feature_settings
from shared.checkpoints.tensors import Tensors
from shared.kernels.linear import make_linear
from shared.kernels.native.eager import operators_for
from shared.kernels.operators import Heads, Norm, Packing, starts_of
from shared.kernels.reference import split_qkv
from shared.kernels.torch_operators import Residual, TorchOperators
from shared.kernels.transfer import upload
from shared.models.encoder import build_encoder_layer
from shared.models.frames import Frames
from shared.models.spec import LayerSpec, LayerWeights, stacked
from shared.runtime.device import Runtime
from shared.runtime.work import Work

_DEFAULTS = {"layer_norm_eps": 1e-5, "feat_extract_norm": "group", "do_stable_layer_norm": False}
_POSITIONS = "encoder.pos_conv_embed.conv"
_EPSILON = 1e-5


def _own_name(name: str) -> str | None:
    name = name.replace("parametrizations.weight.original0", "weight_g")
    name = name.replace("parametrizations.weight.original1", "weight_v").removeprefix("wav2vec2.")
    return None if name == "masked_spec_embed" else name  # which only training uses


class _Convolution:
    """One stage of the feature extractor, on [frames, channels]."""

    def __init__(self, tensors: Tensors, config: ConfigFile, number: int, runtime: Runtime) -> None:
        name, self._runtime = f"feature_extractor.conv_layers.{number}", runtime
        inputs, outputs = [1, *config.sizes("conv_dim")][number : number + 2]
        kernel, stride = (config.sizes(f"conv_{size}")[number] for size in ("kernel", "stride"))
        self._window, self.stride = (kernel * inputs, stride * inputs), stride
        weight, bias = tensors.biased(f"{name}.conv", outputs, inputs, kernel)
        weight = weight.mT.flatten(1)
        self._product: Callable[[Tensor], Tensor] = make_linear(weight, bias, runtime)
        if not number:  # samples need more than 8 bits
            self._product = functools.partial(
                F.linear, weight=runtime.place(weight), bias=runtime.place(bias)
            )
        self._over_time, self._norm = config.text("feat_extract_norm") == "group", None
        if not (self._over_time and number):
            gain, shift = tensors.biased(f"{name}.layer_norm", outputs)
            self._norm = gain.to(runtime.device), shift.to(runtime.device)

    def __call__(self, x: Tensor) -> Tensor:
        x = self._product(self._runtime.place(x).flatten().unfold(0, *self._window))
        if self._norm and self._over_time:
            x = F.batch_norm(x.float(), None, None, *self._norm, True, 0.0, _EPSILON)
        elif self._norm:
            x = F.layer_norm(x.float(), x.shape[1:], *self._norm, _EPSILON)
        return F.gelu(x)


@dataclass(frozen=True)
class _Clips:
    packing: Packing
    operators: TorchOperators

    @property
    def lengths(self) -> Tensor:
        return self.packing.starts.diff().long()

    def attend(self, heads: Heads, qkv: Tensor) -> Tensor:
        parts, packings = split_qkv(heads, qkv, None), (self.packing, self.packing)
        mixed: Tensor = self.operators.kernels.packed_attention(heads, *parts, packings, False)
        return mixed


class Wav2Vec2Encoder:
    """Its frames are the CTC head's logits."""

    def __init__(self, folder: Path, tensors: Tensors, runtime: Runtime) -> None:
        config, tensors = ConfigFile(folder, _DEFAULTS), tensors.renamed(_own_name)
        config.require(hidden_act="gelu", feat_extract_activation="gelu", add_adapter=False)
        self._runtime, self._operators = runtime, operators_for(runtime)
        self._normalizes = read_feature_settings(folder).get("do_normalize", True)
        stages = range(len(config.sizes("conv_dim")))
        self._stages = [_Convolution(tensors, config, number, runtime) for number in stages]
        self.samples_a_frame = math.prod(stage.stride for stage in self._stages)

        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        spec = LayerSpec(
            *(width, heads, heads, width // heads),
            post_norm=not config.values["do_stable_layer_norm"],
            epsilon=config.values["layer_norm_eps"],
            scaled_queries=True,
        )
        norm = Norm(tensors.biased("feature_projection.layer_norm"), "layer", spec.epsilon)
        projection = tensors.biased("feature_projection.projection", width, len(norm.weights[0]))
        self._projection = self._operators.projection(norm, projection)
        direction, length = (tensors.take(f"{_POSITIONS}.weight_{part}") for part in "vg")
        self._positions = runtime.place(direction * length / direction.norm(2, (0, 1), True))
        self._positions_bias = runtime.place(tensors.take(f"{_POSITIONS}.bias", width))
        self._steps = list(self._layers(tensors, config, spec))
        tensors.refuse_leftovers()

    def _layers(
        self, tensors: Tensors, config: ConfigFile, spec: LayerSpec
    ) -> Iterator[Callable[[Residual, _Clips], Residual]]:
        """With the head as the last."""
        width, inner, operators = spec.width, config.size("intermediate_size"), self._operators
        pending = tensors.biased("encoder.layer_norm", width)
        for number in range(config.size("num_hidden_layers")):

            def layer(part: str, *shape: int, number: int = number) -> tuple[Tensor, Tensor]:
                return tensors.biased(f"encoder.layers.{number}.{part}", *shape)

            first, second = layer("layer_norm", width), layer("final_layer_norm", width)
            if spec.post_norm:
                first, second, pending = pending, first, second
            qkv = stacked([layer(f"attention.{one}_proj", width, width) for one in "qkv"])
            for part in qkv:
                part[:width] *= spec.head_dim**-0.5
            weights = LayerWeights(
                *(first, qkv, layer("attention.out_proj", width, width), second),
                layer("feed_forward.intermediate_dense", inner, width),
                layer("feed_forward.output_dense", width, inner),
            )
            yield build_encoder_layer(weights, spec, operators)
            if not spec.post_norm and config.optional_size(
                "adapter_attn_dim"
            ):  # MMS's, by language
                norm = Norm(layer("adapter_layer.norm", width), "layer", _EPSILON)
                down = operators.projection(norm, layer("adapter_layer.linear_1"), "relu")
                up = operators.addition(layer("adapter_layer.linear_2"))
                yield lambda x, _, down=down, up=up: up(*down(x))  # type: ignore[misc]
        head = operators.projection(spec.norm_of(pending), tensors.biased("lm_head"))
        yield lambda x, _: Residual(head(x)[1])

    def _embed(self, samples: Tensor) -> Tensor:
        x = F.layer_norm(samples, samples.shape, eps=1e-7) if self._normalizes else samples
        for stage in self._stages:
            x = stage(x)
        _, x = self._projection(Residual(x.float()))
        _, per_group, kernel = self._positions.shape
        groups, weights = x.shape[1] // per_group, (self._positions, self._positions_bias)
        positions = F.conv1d(x.T, *weights, padding=kernel // 2, groups=groups)
        return x.float() + F.gelu(positions.T[: len(x)])

    def __call__(self, clips: Sequence[Samples]) -> Work[Frames]:
        embedded = []
        for clip in upload(self._runtime, *clips):
            embedded.append(self._embed(clip))
            yield 0
        lengths = [len(rows) for rows in embedded]
        starts = starts_of(lengths)
        packing = Packing(lengths, upload(self._runtime, starts)[0], max(lengths))
        x, sequences = Residual(torch.cat(embedded)), _Clips(packing, self._operators)
        for step in self._steps:
            x = step(x, sequences)
            yield sum(lengths) / len(self._steps)
        return Frames(x.rows, starts[:-1].tolist(), lengths)
