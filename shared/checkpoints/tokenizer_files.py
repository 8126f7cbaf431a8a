"""Read a checkpoint's tokenizer, without importing transformers where that can be avoided."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from shared.errors import StartupError


def read_tokenizer(file: Path, transformers_class: str = "") -> Tokenizer:
    """From tokenizer.json, or else from vocab.json and merges.txt through the named class."""
    try:
        if file.name == "tokenizer.json":
            tokenizer = Tokenizer.from_file(str(file))
        else:
            import transformers  # only here, since importing it takes seconds

            loaded = getattr(transformers, transformers_class).from_pretrained(file.parent)
            tokenizer = loaded.backend_tokenizer
    except Exception as error:
        raise StartupError(f"{file} cannot be read: {error}") from error
    # Training may have left these on in the saved file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def special_token(settings: dict[str, Any], name: str) -> str | None:
    """The text of a token that tokenizer_config.json names, such as `eos_token`."""
    token = settings.get(name)
    text = token.get("content") if isinstance(token, dict) else token
    return str(text) if text else None
