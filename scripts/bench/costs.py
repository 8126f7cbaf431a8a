"""The memory that a costly body takes in the server, and how long /health waits meanwhile."""

import argparse
import contextlib
import itertools
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2 as httpx
import psutil

from bench import servers
from bench.costly_bodies import FORM_ROUTES, FORMS, MEGABYTE, SHAPES, TEMPLATES, filled, form_body
from bench.harness import print_table

JSON = "application/json"


@dataclass
class Cost:
    status: int
    ending: bytes  # of the reply, which may be too large to keep
    reply_bytes: int
    megabytes: float  # the most memory that the server added
    health_seconds: float  # the longest wait for /health meanwhile
    # The most CPU time that one of the server's threads used during such a wait. It shows a
    # thread that holds the GIL, and does not grow when other processes keep the machine busy.
    health_cpu_seconds: float


def _megabytes(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024 / MEGABYTE


def _cpu_seconds(pid: int) -> dict[int, float]:
    return {one.id: one.user_time + one.system_time for one in psutil.Process(pid).threads()}


def _longest_health_wait(pid: int, url: str, done: threading.Event) -> tuple[float, float]:
    """In wall time and in CPU time."""
    wall = cpu = 0.0
    with httpx.Client(timeout=300) as http:
        while not done.wait(0.02):
            before = _cpu_seconds(pid)
            wall = max(wall, http.get(f"{url}/health").elapsed.total_seconds())
            cpu = max(cpu, *(used - before.get(id, 0) for id, used in _cpu_seconds(pid).items()))
    return wall, cpu


def measure(pid: int, url: str, path: str, body: bytes, content_type: str = JSON) -> Cost:
    """Post one body to the server that has this process id and address."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # forget the earlier peak
    before, done = _megabytes(pid, "VmRSS"), threading.Event()
    parts = (body[start : start + MEGABYTE] for start in range(0, len(body), MEGABYTE))
    headers = {"Content-Type": content_type, "Content-Length": str(len(body))}
    ending, size = b"", 0
    with ThreadPoolExecutor(1) as pool:
        waits = pool.submit(_longest_health_wait, pid, url, done)
        try:
            with httpx.stream(
                "POST", url + path, content=parts, headers=headers, timeout=300
            ) as reply:
                for chunk in reply.iter_bytes():
                    ending, size = (ending + chunk)[-1000:], size + len(chunk)
        finally:
            done.set()
    return Cost(reply.status_code, ending, size, _megabytes(pid, "VmHWM") - before, *waits.result())


def _requests(sizes: list[int]) -> Iterator[tuple[str, str, str, bytes, str]]:
    """Each shape at each size, with the routes in turn. Forms parse slowly, and are smaller."""
    routes = itertools.cycle(TEMPLATES.items())
    for size in sizes:
        for name, shape in SHAPES.items():
            (folder, path), templates = next(routes)
            yield folder, path, name, filled(templates[0], shape(size)), JSON
        for name in FORMS:
            yield "whisper_vllm", FORM_ROUTES[0], name, *form_body(name, size // 10)


def main(data: Path, arguments: list[str]) -> None:
    from bench.random_models import random_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[200, 20], help="body sizes")
    parser.add_argument("--seconds", type=float, default=600, help="send no new body after this")
    options = parser.parse_known_args(arguments)[0]
    deadline = time.monotonic() + options.seconds
    # Models so small that what is measured is the request.
    weights = {
        "custom_gpt": random_model("gpt", "small"),
        "bert_oja_skillless": random_model("classifier", "small"),
        "whisper_vllm": "openai/whisper-tiny",
    }
    sizes = [int(megabytes * MEGABYTE) for megabytes in options.megabytes]
    rows: list[dict[str, Any]] = []
    with contextlib.ExitStack() as stack:
        commands = {folder: servers.our_server(folder, weights[folder]) for folder in weights}
        running = {
            folder: stack.enter_context(servers.running(command, {"ENGINE": "torch"}))
            for folder, command in commands.items()
        }
        for folder, path, name, body, content_type in _requests(sizes):
            if time.monotonic() > deadline:
                print("Out of time, so the remaining bodies were not sent")
                break
            pid, port = running[folder]
            cost = measure(pid, f"http://127.0.0.1:{port}", path, body, content_type)
            row = {"Route": f"{folder} {path}", "Body": name, "MB": round(len(body) / MEGABYTE)}
            row |= {"Status": cost.status, "Peak memory added, MB": round(cost.megabytes)}
            rows.append(row | {"Longest /health wait, s": round(cost.health_seconds, 2)})
    print_table("Costly bodies", rows)
    for column in ("Peak memory added, MB", "Longest /health wait, s"):
        print_table(f"The worst: {column}", sorted(rows, key=lambda row: row[column])[:-4:-1])
