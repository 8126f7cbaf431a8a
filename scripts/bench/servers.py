"""Servers on loopback, and clients light enough to share two cores with them."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from bench.harness import ROOT, THREADS, native_bfloat16

VLLM_PYTHON = ROOT / ".venv-vllm" / "bin" / "python"
VLLM_ON_A_CPU = {
    "PYTHONDONTWRITEBYTECODE": "",  # or each engine process compiles its imports again
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": str(THREADS),
}
CPU_DTYPE = "bfloat16" if native_bfloat16() else "float32"

_START_SECONDS = 600
_BOUNDARY = "benchmark-boundary-7d1c"


def free_port() -> int:
    """Below those that the kernel hands out, or a connection could take it while a model loads."""
    while True:
        port = 15_000 + secrets.randbelow(17_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def our_server(folder: str | Path, weights: str, python: Any = sys.executable) -> list[str]:
    return [str(python), str(ROOT / folder / "handler.py"), "--serve", "--weights", weights]


@contextlib.contextmanager
def listening(command: Sequence[str], environment: dict[str, str]) -> Iterator[int]:
    with running(command, environment) as (_, port):
        yield port


@contextlib.contextmanager
def running(command: Sequence[str], environment: dict[str, str]) -> Iterator[tuple[int, int]]:
    """Run a server that takes --port, and give its process id and port once it is healthy."""
    port = free_port()
    # `send_all` reads only replies that state their length, which one that starts early does not.
    environment = os.environ | {"LOG_LEVEL": "WARNING", "KEEPALIVE_SECONDS": "0"} | environment
    with subprocess.Popen([*command, "--port", str(port)], env=environment, stdout=2) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{' '.join(command)} did not start")
                time.sleep(0.05)
            yield process.pid, port
        finally:
            process.terminate()


def vllm_listening(
    python: Path | None, weights: str, *, on_gpu: bool = False
) -> contextlib.AbstractContextManager[int]:
    """vLLM's own server: as it comes on a GPU, and at its quickest on a small CPU."""
    command = [str(python), "-m", "vllm.entrypoints.openai.api_server", "--model", weights]
    command += ["--host", "127.0.0.1", "--disable-log-stats"]
    if on_gpu:  # each run repeats its prompts, which no real load would
        return listening([*command, "--no-enable-prefix-caching"], {"VLLM_NO_USAGE_STATS": "1"})
    command += ["--dtype", CPU_DTYPE, "--enforce-eager", "--max-num-seqs", "8"]
    command += ["--max-num-batched-tokens", "4096"]
    return listening([*command, "--kv-cache-memory-bytes", str(2**29)], VLLM_ON_A_CPU)


@contextlib.contextmanager
def cold_triton_cache() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder),
    ):
        yield


def _healthy(port: int) -> bool:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True
    except OSError:
        return False


def _request(path: str, content_type: str, body: bytes) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def json_request(data: Any, path: str = "/") -> bytes:
    return _request(path, "application/json", json.dumps(data).encode())


def transcription_request(audio: bytes, **fields: str) -> bytes:
    opening = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name="
    body = "".join(f'{opening}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
    body += f'{opening}"file"; filename="audio"\r\n\r\n'
    whole = body.encode() + audio + f"\r\n--{_BOUNDARY}--\r\n".encode()
    return _request("/v1/audio/transcriptions", f"multipart/form-data; boundary={_BOUNDARY}", whole)


def send_all(port: int, requests: Sequence[bytes], clients: int) -> list[tuple[Any, float]]:
    """Each request's reply and latency. A client sends its next once it has an answer."""
    waiting = iter(enumerate(requests))
    answers: dict[int, tuple[Any, float]] = {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            for number, request in waiting:
                start = time.perf_counter()
                writer.write(request)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
                if head.split()[1] != b"200":
                    raise SystemExit(f"The server refused a request: {body!r}")
                reply = json.loads(body) if b"application/json" in head else body.decode()
                answers[number] = reply, time.perf_counter() - start

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(everyone())
    return [answers[number] for number in range(len(requests))]
