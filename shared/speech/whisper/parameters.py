"""The parameters that every Whisper endpoint reads alike."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shared.checkpoints.json_files import read_json
from shared.checkpoints.refusals import FRAME_MODELS
from shared.errors import StartupError
from shared.options import Parameters
from shared.speech.parameters import AUTO, LONGEST_LANGUAGE, language_code

_LONGEST_PROMPT = 10_000


@dataclass(frozen=True)
class Defaults:
    """What a fine-tune's generation_config.json says that it was trained for, and its kind."""

    language: str | None = None
    translate: bool = False
    reads_frames: bool = False  # it is Parakeet or wav2vec2, and not Whisper

    @classmethod
    def read(cls, folder: Path) -> "Defaults":
        model, file = folder / "config.json", folder / "generation_config.json"
        if model.exists() and read_json(model).get("model_type") in FRAME_MODELS:
            return cls(reads_frames=True)
        config = read_json(file) if file.exists() else {}
        language = config.get("language") or _forced_language(config)
        if isinstance(language, list) and len(language) == 1:
            (language,) = language
        if not isinstance(language, str | None):
            raise StartupError(f"language in {file} must be one language, got {language!r}")
        return cls(language and language_code(language), config.get("task") == "translate")


def _forced_language(config: dict[str, Any]) -> str | None:
    """Older trainers save a token. English is left out, since untouched configs have it too."""
    token = dict(config.get("forced_decoder_ids") or ()).get(1)
    names = {number: name for name, number in (config.get("lang_to_id") or {}).items()}
    return None if names.get(token) == "<|en|>" else names.get(token)


def read_prompt(parameters: Parameters) -> str:
    return parameters.text("prompt", "", _LONGEST_PROMPT)


def read_language(
    parameters: Parameters, defaults: Defaults, expected: str | None = None
) -> tuple[str | None, str | None]:
    """The language to force, or else the one to expect. "auto" gives neither."""
    code = language_code(parameters.text("language", "", LONGEST_LANGUAGE)) or defaults.language
    return (None if code == AUTO else code), (None if code or defaults.reads_frames else expected)
