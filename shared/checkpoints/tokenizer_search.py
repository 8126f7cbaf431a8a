"""Find the tokenizer of weights that were saved without one."""

import os
from typing import Any

from loguru import logger

from shared.checkpoints.contents import Contents
from shared.checkpoints.source import ModelFiles
from shared.checkpoints.whisper_models import TOKENIZER_REPOS
from shared.errors import StartupError

_VOCABULARIES = (
    *("tokenizer.json", "vocab.json", "vocab.txt", "*.model"),
    *("characters.json", "meta.pkl"),
)
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "normalizer.json", "chat_template.*"),
)


def has_tokenizer(source: ModelFiles | None) -> bool:
    return bool(source and source.find(*_VOCABULARIES))


def find_tokenizer(contents: Contents, config: dict[str, Any]) -> ModelFiles | None:
    """Where to take it from. None leaves it to the endpoint's loader, which has a fallback.

    `config` is that of the finished model, whose vocabulary may have grown from its base's.
    """
    source = contents.source
    if has_tokenizer(source):
        return source
    if given := os.environ.get("TOKENIZER", "").strip():
        found: ModelFiles | None = _given(given)
    elif has_tokenizer(contents.run):
        found = contents.run
    elif contents.kind == "asr_llm":
        return None  # its loader takes the language model's
    else:
        found = _of_the_base_model(contents, config)
    if found:
        logger.info("{} has no tokenizer, so that of {} is used", source, found)
    elif contents.kind in ("whisper", "classifier"):
        raise StartupError(
            f"{source} has no tokenizer: tokenizer.json is missing, and its config does not show "
            "which one it was trained with. Set TOKENIZER, or pass --tokenizer, to that "
            "tokenizer's folder or Hub id. Unless you added tokens, that is the base model"
        )
    return found


def _given(name: str) -> ModelFiles:
    try:
        source = ModelFiles.open(name)
    except StartupError as error:
        raise StartupError(f"TOKENIZER cannot be found: {error}") from error
    if not has_tokenizer(source):
        raise StartupError(f"TOKENIZER is {name}, which has no tokenizer.json or vocabulary")
    return source


def _of_the_base_model(contents: Contents, config: dict[str, Any]) -> ModelFiles | None:
    """Only where it is certain: the model is named, and its vocabulary has not changed."""
    size = config.get("vocab_size")
    try:
        base = contents.base
        if base is None and (name := config.get("_name_or_path")):
            base = ModelFiles.open(str(name))
        if base and has_tokenizer(base):
            own = base.json("config.json")
            if (own.get("vocab_size"), own.get("model_type")) == (size, config.get("model_type")):
                return base
    except StartupError as error:
        logger.info("The base model's tokenizer is out of reach: {}", error)
    # Whisper has three vocabularies, each of its own size.
    if contents.kind == "whisper" and size in TOKENIZER_REPOS:
        try:
            return ModelFiles.open(TOKENIZER_REPOS[size])
        except StartupError as error:
            logger.info("Whisper's tokenizer is out of reach: {}", error)
    return None
