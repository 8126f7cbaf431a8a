"""`python handler.py`: answer the folder's sample request and check the reply."""

import argparse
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

Handler = Callable[[Any], Any]

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.pt", "model*.onnx")
_SCORE_TOLERANCE = 0.02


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
    return parser.parse_args()


def _answer(make_handler: Callable[[str], Handler], weights: str, request: dict[str, Any]) -> Any:
    started = time.perf_counter()
    handler = make_handler(weights)
    ready = time.perf_counter()
    reply = handler(request)
    _say(f"Started in {ready - started:.1f} s, answered in {time.perf_counter() - ready:.2f} s")
    return reply


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def main(make_handler: Callable[[str], Handler], handler_file: str) -> None:
    """The reply goes to standard output as JSON, and everything else to standard error."""
    folder = Path(os.path.abspath(handler_file)).parent
    manifest = tomllib.loads((folder / "endpoint.toml").read_text(encoding="utf-8"))
    smoke = manifest["smoke"]
    arguments = _parse_arguments("audio" in smoke)
    os.environ.update(RAISE_ERRORS="1", STRICT_PARAMETERS="1")

    weights = arguments.weights or (str(folder) if holds_weights(folder) else None)
    own_weights = weights is not None
    if weights is None:
        weights = manifest["weights"]["smoke"]
        _say(f"This folder holds no weights, so {weights} answers. {smoke.get('note', '')}".strip())
        if (folder / weights).is_dir():
            weights = str(folder / weights)

    try:
        if arguments.input is None:
            request = sample_request(folder, smoke)
        elif "audio" in smoke:
            request = {"inputs": Path(arguments.input).read_bytes()}
        else:
            request = {"inputs": arguments.input}
        reply = _answer(make_handler, weights, request)
    except (OSError, RequestError, StartupError) as error:
        sys.exit(f"Error: {error}")

    print(json.dumps(reply, ensure_ascii=False, allow_nan=False))
    if arguments.input is None:
        if not matches(reply, smoke["expect"], shape_only=own_weights):
            sys.exit(f"Smoke test failed: expected a reply like {smoke['expect']}")
        _say(f"Smoke test passed: the reply {'has the right shape' if own_weights else 'is right'}")
