"""What training changed in the language model: whole tensors, then LoRA adapters."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from shared.checkpoint import Tensors, read_json
from shared.errors import StartupError
from speech_llm.checkpoint import ASRCheckpoint

_TUNED = "language_model."
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "lora_bias")


def tuned_tensors(checkpoint: ASRCheckpoint, base: Path) -> Tensors | None:
    """The language model's tensors under their usual names, or None if it was not trained."""
    stored = checkpoint.tensors
    stored.renamed(lambda n: None if n.startswith((_TUNED, "projector.")) else n).refuse_leftovers()
    own = stored.renamed(lambda n: n.removeprefix(_TUNED) if n.startswith(_TUNED) else None)
    if not (own.names or checkpoint.config.freeze_language_model):
        raise StartupError(
            f"{stored.origin} lacks the tensors {_TUNED}*, though freeze_language_model is false"
        )
    if checkpoint.config.use_lora:
        return _with_adapter(own if own.names else Tensors.open(base), checkpoint.folder)
    return own if own.names else None


def _with_adapter(weights: Tensors, folder: Path) -> Tensors:
    file = folder / "adapter_config.json"
    settings = read_json(file)
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise StartupError(f"{file}: {name} is not supported")
    rank = settings.get("r", 8)
    scale = settings.get("lora_alpha", 8) / (
        math.sqrt(rank) if settings.get("use_rslora") else rank
    )
    adapter = Tensors.open(folder / "adapter_model.safetensors").renamed(
        lambda name: name.removeprefix("base_model.model.").replace(".base_layer.", ".")
    )
    # peft saves the embeddings whole when the vocabulary was resized, as it is here.
    whole = [name for name in adapter.names if ".lora_" not in name]
    readers: dict[str, Callable[[], Tensor]] = {
        name: functools.partial((adapter if name in whole else weights).take, name)
        for name in (*weights.names, *whole)
    }

    def merged(module: str, read: Callable[[], Tensor]) -> Tensor:
        transposed = settings.get("fan_in_fan_out")
        weight = read().T if transposed else read()
        down = adapter.take(f"{module}.lora_A.weight", rank, weight.shape[1])
        up = adapter.take(f"{module}.lora_B.weight", len(weight), rank)
        weight = weight.addmm(up, down, alpha=scale)
        return weight.T if transposed else weight

    modules = {name.partition(".lora_")[0] for name in adapter.names if name not in whole}
    if not modules:
        raise StartupError(f"{adapter.origin} has no LoRA tensors")
    for module in sorted(modules):
        name = f"{module}.weight"
        if name not in readers:
            raise StartupError(f"{adapter.origin} adapts {module}, which the language model lacks")
        readers[name] = functools.partial(merged, module, readers[name])
    return Tensors(weights.origin, readers)
