"""What a caller needs of a model, and the model that runs in this process."""

import importlib.util
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from endpoint_handlers.console import Failure, note, warn
from endpoint_handlers.project.folders import Folder

TIMED_OUT = (408, 504)

# Environment variables that change results. A folder lists more as `settings` under [run].
_SETTINGS = ("DEVICE", "DTYPE", "SEGMENTATION_MODEL", "SPEAKER_MODEL")
# Those that protect a server from large inputs. A folder lists more as `limits` under [run].
_LIMITS = ("MAX_FILE_MB", "MAX_AUDIO_SECONDS", "MAX_CLIPS")
_NO_LIMIT = str(10**12)


class ModelStopped(Failure):
    """It will answer nothing more until it is loaded again."""


@dataclass(frozen=True)
class Answer:
    """What one attempt at a request gave."""

    seconds: float
    status: int | None = None  # None without HTTP, or without a response
    reply: Any = None
    error: str | None = None  # an error object that comes with status 200 is one too
    connected: bool = True
    retry_after: int = 0

    @property
    def message(self) -> str:
        shown = self.status is not None and not 200 <= self.status < 300
        return f"{self.error} (HTTP {self.status})" if shown else str(self.error)

    @property
    def is_busy(self) -> bool:
        """The endpoint is starting or overloaded, so the same request may succeed later."""
        return self.status in (429, 502, 503) or not self.connected

    @property
    def is_cut_off(self) -> bool:
        """The network failed, or else this request takes too long."""
        return self.status in TIMED_OUT or (self.status is None and self.connected)


class ModelClient(Protocol):
    concurrency: int

    def describe(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """All that decides its replies. `earlier` is an earlier description, to compare with."""

    def start(self) -> None: ...

    def ask(self, inputs: Any, parameters: dict[str, Any]) -> Answer:
        """Raises Failure only if no other request could succeed either.

        A recording is its bytes, or the Path of its file.
        """


def error_in(reply: Any) -> str | None:
    """Some handlers return an error object in place of raising."""
    first = reply[0] if isinstance(reply, list) and len(reply) == 1 else reply
    return str(first["error"]) if isinstance(first, dict) and first.get("error") else None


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


def _set_among(usual: tuple[str, ...], folder: Folder, key: str) -> dict[str, str]:
    names = (*usual, *folder.table("run").get(key, ()))
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def given_settings(folder: Folder) -> dict[str, str]:
    """The environment variables that are set, and that decide a result or a refusal."""
    settings = _set_among((*_SETTINGS, "TOKENIZER"), folder, "settings")
    return settings | _set_among(_LIMITS, folder, "limits")


def _with_files_read(inputs: Any) -> Any:
    if isinstance(inputs, list):
        return [one.read_bytes() if isinstance(one, Path) else one for one in inputs]
    return inputs.read_bytes() if isinstance(inputs, Path) else inputs


class LocalModel:
    name = "this machine"
    # Requests in flight together would share batches, and rounding would depend on timing.
    concurrency = 1

    def __init__(self, folder: Folder, weights: str | None) -> None:
        self._folder, self.weights = folder, _choose_weights(folder, weights)

    def describe(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        from endpoint_handlers.client.provenance import describe_weights

        settings = _set_among(_SETTINGS, self._folder, "settings")
        return describe_weights(self.weights, self._folder.listed_files) | {"settings": settings}

    def start(self) -> None:
        from shared.errors import StartupError

        note(f"Loading {self.weights}")
        os.environ.update(RAISE_ERRORS="1", STRICT_PARAMETERS="1")
        for name in (*_LIMITS, *self._folder.table("run").get("limits", ())):
            os.environ[name] = os.environ.get(name, "").strip() or _NO_LIMIT
        spec = importlib.util.spec_from_file_location("handler", self._folder.path / "handler.py")
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        try:
            self._handler = module.EndpointHandler(self.weights)
        except StartupError as error:
            raise Failure(str(error)) from error

    def ask(self, inputs: Any, parameters: dict[str, Any]) -> Answer:
        start = time.perf_counter()
        try:
            reply = self._handler({"inputs": _with_files_read(inputs), "parameters": parameters})
        except Exception as error:
            if not getattr(self._handler, "alive", True):
                raise ModelStopped(f"The model has stopped: {error}") from error
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            return Answer(time.perf_counter() - start, error=f"{kind}{error}")
        return Answer(time.perf_counter() - start, reply=reply, error=error_in(reply))
