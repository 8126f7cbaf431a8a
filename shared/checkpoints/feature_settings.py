"""What a speech checkpoint says of its input."""

from pathlib import Path
from typing import Any

from shared.checkpoints.json_files import read_json
from shared.errors import StartupError

FEATURE_FILES = ("preprocessor_config.json", "processor_config.json")

_SAMPLE_RATE = 16_000


def read_feature_settings(folder: Path) -> dict[str, Any]:
    """transformers 5 moved them from the first file into a part of the second."""
    own, whole = (
        read_json(folder / name) if (folder / name).exists() else {} for name in FEATURE_FILES
    )
    settings: dict[str, Any] = whole.get("feature_extractor") or own
    if (rate := settings.get("sampling_rate", _SAMPLE_RATE)) != _SAMPLE_RATE:
        raise StartupError(f"{folder} has a sampling_rate of {rate}, and only 16000 is served")
    return settings
