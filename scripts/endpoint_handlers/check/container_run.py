"""A script: load a repo's handler as one container does, and send it the sample request.

    python -P container_run.py default|hf-serve REPO WEIGHTS [--offline] [--shape-only]

It runs in a process of its own, in any environment, and imports nothing from this package.
"""

import argparse
import asyncio
import base64
import importlib.util
import json
import socket
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def refuse_connections(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect":
        connection, address = arguments
        if connection.type == socket.SOCK_STREAM and isinstance(address, tuple):
            raise OSError(f"The check runs offline, and the handler connected to {address[0]}")


def load(repo: Path, weights: str, *, on_path: bool) -> Any:
    spec = importlib.util.spec_from_file_location("handler.EndpointHandler", repo / "handler.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    if on_path:
        sys.path.insert(0, str(repo))
        sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module.EndpointHandler(weights)


def default_container(repo: Path, weights: str, request: dict[str, Any]) -> bytes:
    """The repo is on the path, audio comes as bytes, and a pool thread makes the call."""
    handler = load(repo, weights, on_path=True)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(handler, request).result()
    import orjson

    return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)


def hf_serve(repo: Path, weights: str, request: dict[str, Any]) -> bytes:
    """The repo is not on the path, requests are JSON, and the event loop makes the call."""
    handler = load(repo, weights, on_path=False)
    if isinstance(request["inputs"], bytes):
        request["inputs"] = base64.b64encode(request["inputs"]).decode()

    async def call() -> Any:
        return handler(request)

    return json.dumps(asyncio.run(call()), ensure_ascii=False, allow_nan=False).encode()


def main() -> None:
    containers = {"default": default_container, "hf-serve": hf_serve}
    parser = argparse.ArgumentParser()
    parser.add_argument("container", choices=containers)
    parser.add_argument("repo", type=Path)
    parser.add_argument("weights")
    parser.add_argument("--offline", action="store_true")
    parser.add_argument("--shape-only", action="store_true")
    arguments = parser.parse_args()
    if arguments.offline:
        sys.addaudithook(refuse_connections)

    repo = arguments.repo
    smoke = tomllib.loads((repo / "endpoint.toml").read_text(encoding="utf-8"))["smoke"]
    inputs = (repo / smoke["audio"]).read_bytes() if "audio" in smoke else smoke["inputs"]
    request = {"inputs": inputs, "parameters": smoke.get("parameters", {})}
    reply = json.loads(containers[arguments.container](repo, arguments.weights, request))

    # Only now, so that the handler has had to find shared/ by itself.
    sys.path.append(str(repo))
    matches = importlib.import_module("shared.entry").matches
    shape_only = arguments.shape_only or smoke.get("shape_only", False)
    if not matches(reply, smoke["expect"], shape_only=shape_only):
        sys.exit(f"The reply was {reply}, and endpoint.toml expects one like {smoke['expect']}")
    print(json.dumps(reply))


if __name__ == "__main__":
    main()
