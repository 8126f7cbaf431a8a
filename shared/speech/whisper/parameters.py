"""The parameters that every Whisper endpoint reads alike."""

import re

from shared.options import Parameters

_LONGEST_PROMPT = 10_000
_ALIASES = {"français": "fr", "francais": "fr", "nb": "no", "iw": "he", "jv": "jw", "fil": "tl"}


def read_prompt(parameters: Parameters) -> str:
    return parameters.text("prompt", "", _LONGEST_PROMPT)


def read_language(parameters: Parameters, default: str | None) -> str | None:
    """A code from "fr", "fr-CA", "French" or "<|fr|>". "auto" gives None, which detects it."""
    name = parameters.text("language", "", 40).strip().lower().strip("<|>")
    if not name:
        return default
    if name == "auto":
        return None
    code = re.split("[-_]", name)[0]
    if len(code) <= 3 or code in _ALIASES:
        return _ALIASES.get(code, code)
    # This import takes a while, and most requests give a code.
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return str(TO_LANGUAGE_CODE.get(name, name))
