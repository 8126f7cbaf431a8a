"""`python handler.py`: answer the folder's sample request and check the reply, or serve."""

import argparse
import gc
import json
import os
import sys
import time
import tomllib
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from shared.errors import RequestError, StartupError
from shared.runtime.memory import freeze_imports
from shared.scratch import remove_scratch_on_sigterm
from shared.settings import env_integer

MakeHandler = Callable[[str], Callable[[Any], Any]]

_WEIGHT_FILES = (
    *("*.safetensors", "pytorch_model*.bin", "*.pt", "model*.onnx"),
    *("model_*.bin", "gpt2*.bin", "adapter_model.bin", "checkpoint-*/*model*.*"),
)
_SCORE_TOLERANCE = 0.02
_MOUNTED = "/repository"  # where the platform puts the weights


def holds_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)


def matches(reply: Any, expected: Any, *, shape_only: bool = False) -> bool:
    """Whether a reply has what is expected. Strings are patterns, in which * is any text."""
    if isinstance(expected, dict):
        return isinstance(reply, dict) and all(
            key in reply and matches(reply[key], value, shape_only=shape_only)
            for key, value in expected.items()
        )
    if isinstance(expected, list):
        if not isinstance(reply, list):
            return False
        if shape_only and not expected:  # any list
            return True
        if shape_only:
            return bool(reply) and all(matches(x, expected[0], shape_only=True) for x in reply)
        return len(reply) == len(expected) and all(map(matches, reply, expected))
    if isinstance(expected, str):
        return isinstance(reply, str) and (shape_only or fnmatchcase(reply, expected))
    return isinstance(reply, int | float) and (
        shape_only or abs(reply - expected) <= _SCORE_TOLERANCE
    )


def sample_request(folder: Path, smoke: dict[str, Any]) -> dict[str, Any]:
    inputs = (folder / smoke["audio"]).read_bytes() if "audio" in smoke else smoke["inputs"]
    return {"inputs": inputs, "parameters": smoke.get("parameters", {})}


def _parse_arguments(takes_audio: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Answer a sample request and check the reply.")
    if takes_audio:
        parser.add_argument("input", nargs="?", metavar="FILE", help="a recording to transcribe")
    else:
        parser.add_argument("input", nargs="?", metavar="TEXT", help="a text to answer")
    parser.add_argument("--weights", help="a folder or Hub id, in place of this folder's weights")
    parser.add_argument("--serve", action="store_true", help="serve over HTTP instead")
    parser.add_argument("--port", type=int, help="to serve on (default: PORT, or 8000)")
    return parser.parse_args()


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def choose_weights(folder: Path, manifest: dict[str, Any], given: str | None) -> tuple[str, bool]:
    """The weights to load, and whether they are the user's rather than the smoke weights."""
    if given or holds_weights(folder):
        return given or str(folder), True
    name, note = manifest["weights"]["smoke"], manifest["smoke"].get("note", "")
    _say(f"This folder holds no weights, so {name} answers. {note}".strip())
    return str(folder / name) if (folder / name).is_dir() else name, False


def _request(folder: Path, smoke: dict[str, Any], given: str | None) -> dict[str, Any]:
    if given is None:
        return sample_request(folder, smoke)
    return {"inputs": Path(given).read_bytes() if "audio" in smoke else given}


def _start(make_handler: MakeHandler, weights: str) -> Callable[[Any], Any]:
    remove_scratch_on_sigterm()
    freeze_imports()
    gc.enable()  # which handler.py turned off for its imports
    return make_handler(weights)


def _smoke(make_handler: MakeHandler, weights: str, request: dict[str, Any]) -> Any:
    os.environ["STRICT_PARAMETERS"] = "1"
    started = time.perf_counter()
    handler = _start(make_handler, weights)
    ready = time.perf_counter()
    reply = handler(request)
    _say(f"Started in {ready - started:.1f} s, answered in {time.perf_counter() - ready:.2f} s")
    print(json.dumps(reply, ensure_ascii=False, allow_nan=False))
    return reply


def _serve(
    make_handler: MakeHandler,
    weights: str,
    folder: Path,
    smoke: dict[str, Any],
    host: str,
    port: int | None,
) -> None:
    try:
        from shared.runtime import footprint
        from shared.serving.app import serve
        from shared.serving.settings import ServerSettings
    except ModuleNotFoundError as error:
        raise StartupError(f"{error}. Run: pip install -r requirements-server.txt") from error
    settings, interface = ServerSettings.from_env(), os.environ.get("INTERFACE") or host
    port = port or env_integer("PORT", 8000, high=65535)
    inputs = folder / smoke["audio"] if "audio" in smoke else smoke.get("inputs")
    sample = {"inputs": inputs, "parameters": smoke.get("parameters", {})}
    handler = _start(make_handler, weights)
    if footprint.reported is None:  # a handler that does not report by itself
        footprint.report_memory(str(folder / "handler.py"))
    footprint.report_queue(settings.queue_requests, settings.queue_megabytes)
    serve(handler, folder.name, settings, interface, port, sample, weights)


def main(make_handler: MakeHandler, handler_file: str, *, container_serves: bool = False) -> None:
    """The reply goes to standard output as JSON, and everything else to standard error.

    With `container_serves`, setting MODEL_ID or PORT starts the server with no --serve, as a
    container's command does. Only then does it listen on every interface by default.
    """
    folder = Path(os.path.abspath(handler_file)).parent
    manifest = tomllib.loads((folder / "endpoint.toml").read_text(encoding="utf-8"))
    smoke = manifest["smoke"]
    arguments = _parse_arguments("audio" in smoke)
    os.environ["RAISE_ERRORS"] = "1"
    given, host = arguments.weights, "127.0.0.1"
    in_container = container_serves and (os.environ.get("MODEL_ID") or os.environ.get("PORT"))
    if in_container and arguments.input is None:
        mounted = _MOUNTED if os.path.isdir(_MOUNTED) or not arguments.serve else None
        given = given or os.environ.get("MODEL_ID") or mounted
        if not arguments.serve:
            arguments.serve, host = True, "0.0.0.0"
    weights, own = choose_weights(folder, manifest, given)
    try:
        if arguments.serve:
            return _serve(make_handler, weights, folder, smoke, host, arguments.port)
        reply = _smoke(make_handler, weights, _request(folder, smoke, arguments.input))
    except (OSError, RequestError, StartupError) as error:
        sys.exit(f"Error: {error}")
    if arguments.input is None:
        shape_only = own or smoke.get("shape_only", False)
        if not matches(reply, smoke["expect"], shape_only=shape_only):
            sys.exit(f"Smoke test failed: expected a reply like {smoke['expect']}")
        _say(f"Smoke test passed: the reply {'has the right shape' if shape_only else 'is right'}")
