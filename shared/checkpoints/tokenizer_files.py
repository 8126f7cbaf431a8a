"""Read a checkpoint's tokenizer, without importing transformers where that can be avoided."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from shared.checkpoints.json_files import read_json
from shared.errors import StartupError

CHAT_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
_NAMED_TOKENS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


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


def _optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def named_tokens(folder: Path) -> dict[str, str]:
    """The text of `eos_token`, and of each other token that the tokenizer's settings name."""
    files = [_optional_json(folder / name) for name in _SETTINGS_FILES]
    found = ((name, special_token(file, name)) for file in files for name in _NAMED_TOKENS)
    return {name: text for name, text in found if text}


def read_generation_config(folder: Path) -> dict[str, Any]:
    return _optional_json(folder / "generation_config.json")


def read_chat_template(folder: Path) -> str | None:
    """From a file of its own, or else from tokenizer_config.json. Of several, the default."""
    as_text, as_json = (folder / name for name in CHAT_TEMPLATE_FILES)
    if as_text.exists():
        try:
            return as_text.read_text(encoding="utf-8")
        except (OSError, ValueError) as error:
            raise StartupError(f"{as_text} cannot be read: {error}") from error
    file = as_json if as_json.exists() else folder / "tokenizer_config.json"
    template = _optional_json(file).get("chat_template")
    if isinstance(template, list) and all(isinstance(one, dict) for one in template):
        template = {one.get("name"): one.get("template") for one in template}.get("default")
    if not isinstance(template, str | None):
        raise StartupError(f"{file} needs chat_template as a string")
    return template
