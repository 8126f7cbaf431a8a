"""A model that was read from another format, as transformers would have saved it."""

from dataclasses import dataclass, field
from typing import Any

from shared.checkpoints.tensors import Tensors


@dataclass(frozen=True)
class Converted:
    tensors: Tensors
    config: dict[str, Any]
    generation_config: dict[str, Any] = field(default_factory=dict)  # what the format adds to it
