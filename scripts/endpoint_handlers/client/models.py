"""What a caller needs of a model, and the model that runs in this process."""

import importlib.util
import os
from pathlib import Path
from typing import Any, Protocol

from endpoint_handlers.console import Failure, note, warn
from endpoint_handlers.project.folders import Folder

# Environment variables that change results. A folder lists more as `settings` under [run].
_SETTINGS = ("DEVICE", "DTYPE", "SEGMENTATION_MODEL", "SPEAKER_MODEL")


class Refused(Exception):
    """One request failed. Others may succeed."""


class Model(Protocol):
    concurrency: int

    def describe(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """All that decides its replies. `earlier` is an earlier description, to compare with."""

    def start(self) -> None: ...

    def ask(self, inputs: Any, parameters: dict[str, Any]) -> Any:
        """The handler's reply. Raises Refused, or Failure if the run cannot go on."""


def checked(reply: Any) -> Any:
    """Some handlers return an error object in place of raising."""
    first = reply[0] if isinstance(reply, list) and len(reply) == 1 else reply
    if isinstance(first, dict) and first.get("error"):
        raise Refused(str(first["error"]))
    return reply


def _choose_weights(folder: Folder, given: str | None) -> str:
    from shared.entry import holds_weights

    if given:
        return str(Path(given).expanduser())
    if holds_weights(folder.path):
        return str(folder.path)
    if default := folder.weights("default"):
        return default
    warn(f"{folder.name} names no default weights, so its smoke weights answer.")
    return str(folder.weights("smoke"))


class LocalModel:
    # Requests in flight together would share batches, and rounding would depend on timing.
    concurrency = 1

    def __init__(self, folder: Folder, weights: str | None) -> None:
        self._folder, self._weights = folder, _choose_weights(folder, weights)

    def describe(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        from endpoint_handlers.client.provenance import describe_weights

        names = (*_SETTINGS, *self._folder.table("run").get("settings", ()))
        settings = {name: os.environ[name] for name in names if os.environ.get(name)}
        return describe_weights(self._weights, self._folder.listed_files) | {"settings": settings}

    def start(self) -> None:
        from shared.errors import StartupError

        note(f"Loading {self._weights}")
        os.environ.update(RAISE_ERRORS="1", STRICT_PARAMETERS="1")
        spec = importlib.util.spec_from_file_location("handler", self._folder.path / "handler.py")
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        try:
            self._handler = module.EndpointHandler(self._weights)
        except StartupError as error:
            raise Failure(str(error)) from error

    def ask(self, inputs: Any, parameters: dict[str, Any]) -> Any:
        try:
            reply = self._handler({"inputs": inputs, "parameters": parameters})
        except Exception as error:
            if not getattr(self._handler, "alive", True):
                raise Failure(f"The model has stopped: {error}") from error
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            raise Refused(f"{kind}{error}") from error
        return checked(reply)
