"""Read a checkpoint's JSON files. It is apart from `tensors`, which has to import torch."""

import json
from pathlib import Path
from typing import Any

from shared.errors import StartupError


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{file} is missing") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"{file} cannot be read: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{file} must hold a JSON object")
    return content
