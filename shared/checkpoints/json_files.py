"""Read and write a checkpoint's JSON files, without importing torch."""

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


def write_json(file: Path, content: dict[str, Any]) -> None:
    """The same content always gives the same bytes, so that publishing it again changes nothing."""
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
