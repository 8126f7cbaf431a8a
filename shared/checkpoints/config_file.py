"""A checkpoint's config.json, read without transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shared.checkpoints.json_files import read_json
from shared.errors import StartupError


class ConfigFile:
    """A config.json whose values are checked as they are read. Null means absent.

    `part` names an object within it, to be read instead.
    """

    def __init__(
        self, folder: Path, defaults: Mapping[str, Any] | None = None, part: str | None = None
    ) -> None:
        self.path = folder / "config.json"
        self.stored = read_json(self.path)
        if part:
            self.stored = self.stored.get(part) or {}
        given = {name: value for name, value in self.stored.items() if value is not None}
        self.values = {**(defaults or {}), **given}

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.values.get(name, default)
        if not isinstance(value, int) or value < least:
            raise StartupError(f"{self.path} needs {name} as a whole number, {least} or more")
        return value

    def optional_size(self, name: str) -> int | None:
        return self.size(name) if name in self.values else None

    def sizes(self, name: str, least: int = 1) -> list[int]:
        value = self.values.get(name)
        if not isinstance(value, list) or not all(isinstance(n, int) and n >= least for n in value):
            raise StartupError(f"{self.path} needs {name} as a list of whole numbers")
        return value

    def require(self, **supported: Any) -> None:
        """Refuse a value that describes another model than the one that is built."""
        for name, value in supported.items():
            if (found := self.values.get(name, value)) != value:
                raise StartupError(
                    f"{self.path} has {name} {found!r}, and only {value!r} is served"
                )

    def text(self, name: str) -> str:
        value = self.values.get(name)
        if not isinstance(value, str):
            raise StartupError(f"{self.path} needs {name} as a string")
        return value
