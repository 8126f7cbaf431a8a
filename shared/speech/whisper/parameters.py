"""The parameters that every Whisper endpoint reads alike."""

from shared.options import Parameters
from shared.speech.parameters import AUTO, LONGEST_LANGUAGE, language_code

_LONGEST_PROMPT = 10_000


def read_prompt(parameters: Parameters) -> str:
    return parameters.text("prompt", "", _LONGEST_PROMPT)


def read_language(parameters: Parameters, default: str | None) -> str | None:
    """None, which "auto" gives, detects the language."""
    code = language_code(parameters.text("language", "", LONGEST_LANGUAGE))
    return None if code == AUTO else code or default
