"""A checkpoint's config.json, read without transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shared.checkpoints.json_files import read_json
from shared.errors import StartupError


class ConfigFile:
    """A config.json whose values are checked as they are read. Null means absent."""

    def __init__(self, folder: Path, defaults: Mapping[str, Any] | None = None) -> None:
        self.path = folder / "config.json"
        self.stored = read_json(self.path)
        given = {name: value for name, value in self.stored.items() if value is not None}
        self.values = {**(defaults or {}), **given}

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.values.get(name, default)
        if not isinstance(value, int) or value < least:
            raise StartupError(f"{self.path} needs {name} as a whole number, {least} or more")
        return value

    def optional_size(self, name: str) -> int | None:
        return self.size(name) if name in self.values else None

    def text(self, name: str) -> str:
        value = self.values.get(name)
        if not isinstance(value, str):
            raise StartupError(f"{self.path} needs {name} as a string")
        return value
