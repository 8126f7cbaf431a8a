"""Load a model through transformers: strictly, and with no code from its repo."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
import transformers
from loguru import logger

from shared.checkpoints import pickles
from shared.checkpoints.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from shared.checkpoints.json_files import read_json
from shared.checkpoints.locating import locate
from shared.checkpoints.tensors import guard_pickles
from shared.errors import StartupError

_TRAINING_ONLY = "masked_spec_embed"  # wav2vec2's, which many checkpoints leave out


def pretrained_config(folder: Path) -> Any:
    file = folder / "config.json"
    kind = read_json(file).get("model_type")
    if isinstance(kind, str) and kind not in transformers.CONFIG_MAPPING:
        raise StartupError(
            f"{file} describes a {kind} model, which transformers {transformers.__version__} does "
            "not have. It needs a container with a newer transformers"
        )
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise StartupError(f"{file} cannot be used: {error}") from error


def _guard(folder: Path) -> None:
    """With peft installed, transformers also reads an adapter, and the base model that it names."""
    guard_pickles(folder)
    if (folder / ADAPTER_CONFIG).exists() and importlib.util.find_spec("peft"):
        safe, pickled = (folder / name for name in ADAPTER_WEIGHTS)
        if pickled.exists() and not safe.exists():
            pickles.guard(pickled)
        if base := read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"):
            guard_pickles(locate(base))


def load_pretrained(
    model_class: Any,
    folder: Path,
    dtype: torch.dtype,
    device: torch.device,
    *,
    flash: bool = True,
    **source: Any,
) -> Any:
    """`flash` tries flash attention. A `config` and `state_dict` in `source` replace the files."""

    def load(**attention: str) -> Any:
        return model_class.from_pretrained(
            None if source else folder,
            torch_dtype=dtype,  # the spelling that transformers 4 and 5 both take
            trust_remote_code=False,
            output_loading_info=True,
            **source,
            **attention,
        )

    if not source:
        _guard(folder)
    loaded = None
    half_on_gpu = device.type == "cuda" and dtype.itemsize == 2
    if flash and half_on_gpu and importlib.util.find_spec("flash_attn"):
        try:
            loaded = load(attn_implementation="flash_attention_2")
        except Exception as error:
            logger.warning("Running without flash attention, which failed: {}", error)
    try:
        model, report = loaded or load()
    except Exception as error:
        raise StartupError(f"{folder} cannot be loaded: {error}") from error
    if missing := sorted(name for name in report["missing_keys"] if _TRAINING_ONLY not in name):
        raise StartupError(f"{folder} lacks the tensor {missing[0]}")
    return model.to(device).eval().requires_grad_(False)
