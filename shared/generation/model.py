"""What the engine needs from a model: how a request becomes a prefilled prompt, and its limits."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shared.generation.kv_cache import Cache, make_cache
from shared.generation.pools import CachePlan, Pool
from shared.generation.sampler import Sampler
from shared.generation.sequence import Sequence
from shared.models.decoder import Decoder, DecoderOnKernels, Prefilled
from shared.runtime.device import Runtime
from shared.runtime.work import Work
from shared.settings import MEBIBYTE, env_integer

Prompts = list[tuple[Any, Sequence]]  # each request is of the model's own class


class Model(ABC):
    runtime: Runtime
    decoder: Decoder
    sampler: Sampler
    plan: CachePlan
    vocabulary_size: int
    prefill_tokens: int  # the most prompt and encoder work between two steps
    # Replaces the sampler's draw, from each slot's scores. Steps then cannot be captured.
    choose: Callable[[Prompts, Tensor], Tensor] | None = None

    @abstractmethod
    def prefill(self, prompts: Prompts) -> Work[list[Prefilled | None]]:
        """None finishes a request that has nothing to generate. A CPU gets one prompt at a time."""

    def make_cache(self, pool: Pool) -> Cache:
        return make_cache(self.decoder, pool)


def cache_budget(runtime: Runtime, cpu_megabytes: int, gpu_megabytes: int | None = None) -> int:
    """In bytes. By default a GPU gives at most half of the memory that the weights have left."""
    default = cpu_megabytes
    if runtime.on_gpu:
        half_free = torch.cuda.mem_get_info(runtime.device)[0] // 2 // MEBIBYTE
        default = min(half_free, gpu_megabytes or half_free)
    return env_integer("CACHE_MEGABYTES", default) * MEBIBYTE


def plan_cache(
    decoder: Decoder, cache_bytes: int, max_sequences: int, beam_widths: tuple[int, ...]
) -> CachePlan:
    """`beam_widths` are those to capture steps for, where steps are captured."""
    spec, runtime = decoder.spec, decoder.runtime
    sizes = decoder.position_bytes, spec.max_positions, spec.encoder_positions
    captured = beam_widths if runtime.host_bound else ()
    layout = {"lazy": not runtime.on_gpu, "mixes_windows": isinstance(decoder, DecoderOnKernels)}
    return CachePlan(cache_bytes, max_sequences, *sizes, captured, **layout)
