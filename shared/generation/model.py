"""What the engine needs from a model: how a request becomes a prefilled prompt, and its limits."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shared.generation.dense_cache import Cache
from shared.generation.sampler import Sampler
from shared.generation.sequence import Sequence
from shared.models.decoder import Decoder, DecoderOnTorch, Prefilled
from shared.runtime.device import Runtime
from shared.runtime.work import Work
from shared.settings import MEBIBYTE, env_integer

Prompts = list[tuple[Any, Sequence]]  # each request is of the model's own class

_NO_BOUND_MEGABYTES = 2**30


@dataclass(frozen=True)
class EngineLimits:
    max_sequences: int
    max_positions: int
    cache_bytes: int

    @classmethod
    def of(cls, decoder: Decoder, max_sequences: int, cpu_megabytes: int) -> "EngineLimits":
        """By default a GPU's cache is bounded only by the memory that is left."""
        default = _NO_BOUND_MEGABYTES if decoder.runtime.host_bound else cpu_megabytes
        cache_bytes = env_integer("CACHE_MEGABYTES", default) * MEBIBYTE
        return cls(max_sequences, decoder.spec.max_positions, cache_bytes)


class Model(ABC):
    runtime: Runtime
    decoder: Decoder
    sampler: Sampler
    limits: EngineLimits
    vocabulary_size: int
    prefill_tokens: int  # the most prompt and encoder work between two steps
    # Replaces the sampler's draw, from each slot's scores. Steps then cannot be captured.
    choose: Callable[[Prompts, Tensor], Tensor] | None = None

    @property
    def position_bytes(self) -> int:
        return self.decoder.position_bytes

    @abstractmethod
    def prefill(self, prompts: Prompts) -> Work[list[Prefilled | None]]:
        """None finishes a request that has nothing to generate. A CPU gets one prompt at a time."""

    def own_cache(self) -> Cache | None:
        """A new cache for one batch, if the model runs without our decoder."""
        return None

    def widen(self, runtime: Runtime) -> None:
        """Go on in this wider precision, since float16 has overflowed."""
        assert isinstance(self.decoder, DecoderOnTorch)
        self.decoder.widen(runtime)
        self.runtime = runtime
