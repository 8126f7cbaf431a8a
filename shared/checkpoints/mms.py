"""MMS keeps a small adapter and a head for each language, beside weights that hold one of them."""

import os
from typing import TYPE_CHECKING, Any

from shared.checkpoints.source import ModelFiles
from shared.errors import StartupError

if TYPE_CHECKING:
    from shared.checkpoints.tensors import Converted

TOKENIZER_CONFIG = "tokenizer_config.json"


def other_adapter(source: ModelFiles, config: dict[str, Any]) -> str | None:
    """The file for MMS_LANGUAGE, unless the weights hold that language already."""
    wanted = os.environ.get("MMS_LANGUAGE", "").strip().lower()
    if not (wanted and config.get("adapter_attn_dim")):
        return None
    if wanted == source.json(TOKENIZER_CONFIG).get("target_lang"):
        return None
    if (name := f"adapter.{wanted}.safetensors") not in source.names:
        raise StartupError(
            f"MMS_LANGUAGE is {wanted!r}, but {source} has no adapter for it. "
            "Give a code of three letters, such as fra, when you stage or publish"
        )
    return name


def language_of(adapter: str) -> str:
    return adapter.removeprefix("adapter.").removesuffix(".safetensors")


def read_mms(source: ModelFiles, adapter: str, config: dict[str, Any]) -> "Converted":
    from shared.checkpoints.locating import locate
    from shared.checkpoints.tensors import Converted, Tensors

    whole = locate(source.root, source.revision) / source.prefix
    parts = Tensors.open(whole), Tensors.open(source.file(adapter))
    merged = Tensors(str(source), {name: one.reader(name) for one in parts for name in one.names})
    return Converted(merged, config | {"vocab_size": len(merged.reader("lm_head.bias")())})
