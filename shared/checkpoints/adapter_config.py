"""A PEFT adapter's settings: whether it can be merged, and how strongly each layer counts."""

import math
import re
from pathlib import Path
from typing import Any

from shared.checkpoints.json_files import read_json
from shared.errors import StartupError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# With any of these, the trained model is not the base's weights plus a low-rank product.
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("monteclora_config", "target_parameters", "trainable_token_indices"),
    *("use_bdlora", "use_qalora"),
)
# The others, such as PiSSA and LoftQ, also change the base's weights before training.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_ADVICE = "Merge it with peft's merge_and_unload(), and give the folder that save_pretrained writes"


class AdapterConfig:
    """Refuses, by name, every method but LoRA, rsLoRA and DoRA."""

    def __init__(self, file: Path) -> None:
        self.settings: dict[str, Any] = read_json(file)
        self._file = file
        method = self.settings.get("peft_type", "LORA")
        initialization = self.settings.get("init_lora_weights")
        unsupported = [name for name in _VARIANTS if self.settings.get(name)]
        if initialization is not None and initialization not in _PLAIN_INITIALIZATIONS:
            unsupported.append(f"init_lora_weights={initialization}")
        if method != "LORA":
            raise StartupError(
                f"{file}: the method {method} is not supported, only LoRA, rsLoRA and DoRA. "
                f"{_ADVICE}. Prompt and prefix tuning cannot be merged"
            )
        if unsupported:
            raise StartupError(f"{file}: {unsupported[0]} is not supported. {_ADVICE}")

    def rank(self, module: str) -> int:
        return int(self._for_module(module, "rank_pattern", "r"))

    def scale(self, module: str) -> float:
        alpha, rank = self._for_module(module, "alpha_pattern", "lora_alpha"), self.rank(module)
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _for_module(self, module: str, patterns: str, default: str) -> float:
        """peft takes the first pattern that matches the end of the module's name."""
        try:
            found = (
                value
                for pattern, value in (self.settings.get(patterns) or {}).items()
                if re.fullmatch(rf"(.*\.)?({pattern})", module)
            )
            return float(next(found, self.settings.get(default, 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise StartupError(f"{self._file}: {default} or {patterns} is wrong: {error}") from None
