"""A chat model through our server and through llama.cpp's, in Q8_0: new tokens a second.

    make bench DATA=. MODEL=custom_gpt ARGS="--chat --llama-cpp path/to/its/bin"

Both get the same requests on /v1/chat/completions. Each reply is sampled from the 40 likeliest
tokens, and ignores the end of its turn. The time covers the prompts and HTTP too. llama.cpp runs
with each of its settings below and keeps its prompt cache, and every case takes its best.

conda-forge builds llama.cpp for SSE3 alone, which makes it about half as fast as it can
be. For a fair figure, give a build that was made with GGML_NATIVE=ON.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import custom_gpt_llama as llama
from bench.harness import THREADS, print_table
from bench.servers import json_request, listening, our_server

_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OURS = "ours"
_CLIENTS = (1, 8)
_SETTINGS = ("-fa on", "-fa off", "-fa on -kvu", "-fa off -kvu")
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
_TASKS = ("Explain", "Write a story about", "List ten facts about", "Write a poem about")
_TOPICS = (
    *("lighthouses", "the tides", "bread", "volcanoes", "chess", "honey bees", "the Moon"),
    *("railways", "glaciers", "coffee", "the printing press", "whales", "bridges"),
)
_SETTLE_SECONDS = 0.1  # for the last server's idle threads to stop spinning


@dataclass(frozen=True)
class _Case:
    clients: int
    stream: bool

    def __str__(self) -> str:
        return f"{self.clients} client{'s' * (self.clients > 1)}{', streamed' * self.stream}"


def _request(number: int, new_tokens: int, stream: bool) -> bytes:
    task, topic = _TASKS[number % len(_TASKS)], _TOPICS[number % len(_TOPICS)]
    body = {"messages": [{"role": "user", "content": f"{task} {topic}."}], "seed": number}
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    fields = body | _SAMPLING | streaming | {"max_tokens": new_tokens}
    return json_request(fields, "/v1/chat/completions")


async def _usage(port: int, request: bytes) -> dict[str, int]:
    """Only the last event is parsed, since the clients share the servers' cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(request.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
        reply = (await reader.read()).decode(errors="replace")
    if '"usage":' not in reply:
        raise SystemExit(f"The server refused a request: {reply[:500]}")
    return dict(json.JSONDecoder().raw_decode(reply.rpartition('"usage":')[2].lstrip())[0])


def _time(port: int, requests: list[bytes]) -> tuple[float, list[tuple[int, int]]]:
    """The seconds that they take together, and each one's tokens of prompt and of reply."""

    async def everyone() -> list[dict[str, int]]:
        return await asyncio.gather(*(_usage(port, request) for request in requests))

    time.sleep(_SETTLE_SECONDS)
    start = time.perf_counter()
    usages = asyncio.run(everyone())
    seconds = time.perf_counter() - start
    return seconds, [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages]


def _speeds(ports: dict[str, int], case: _Case, runs: int, new_tokens: int) -> dict[str, float]:
    """The servers take turns, so that the machine's drift falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in ports}
    for run in range(runs):
        first = (2 * run + case.stream) * max(_CLIENTS) + case.clients
        requests = [_request(first + n, new_tokens, case.stream) for n in range(case.clients)]
        counts = {}
        for name, port in ports.items():
            taken, counts[name] = _time(port, requests)
            seconds[name].append(taken)
        expected = [(prompt, new_tokens) for prompt, _ in counts[_OURS]]
        if any(own != expected for own in counts.values()):
            raise SystemExit(f"The servers did not do the same work: {counts}")
    return {name: case.clients * new_tokens / statistics.median(seconds[name]) for name in ports}


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default=_WEIGHTS, help="a Llama with SmolLM2's tokenizer")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--settings", nargs="*", default=_SETTINGS, help="llama-server's, quoted")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=128)
    return parser.parse_known_args(arguments)[0]


def _commands(options: argparse.Namespace) -> dict[str, list[str]]:
    commands = {_OURS: our_server("custom_gpt", options.weights)}
    for settings in options.settings if options.llama_cpp else ():
        model = llama.models(options.llama_cpp, options.weights)[1]
        command = [options.llama_cpp / "llama-server", "-m", model, "--host", "127.0.0.1"]
        command += ["-t", THREADS, "-np", max(_CLIENTS), "-c", 512 * max(_CLIENTS), "--min-p", 0]
        command += ["--no-webui", "--log-disable", *settings.split()]
        commands[f"{llama.NAME}, {settings}"] = [*map(str, command)]
    return commands


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    with contextlib.ExitStack() as stack:
        commands = _commands(options).items()
        ports = {name: stack.enter_context(listening(command, {})) for name, command in commands}
        for port in ports.values():
            _time(port, [_request(n, 4, False) for n in range(max(_CLIENTS))])
        rows: dict[str, dict[str, Any]] = {name: {"Server": name} for name in ports}
        lead = {"Server": "Our lead over the best of them"}
        for case in itertools.starmap(_Case, itertools.product(_CLIENTS, (False, True))):
            speeds = _speeds(ports, case, options.runs, options.new_tokens)
            for name, speed in speeds.items():
                rows[name][str(case)] = f"{speed:.0f}"
            if others := [speed for name, speed in speeds.items() if name != _OURS]:
                lead[str(case)] = f"{speeds[_OURS] / max(others):.2f}x"
    table = [*rows.values(), *([lead] if len(ports) > 1 else [])]
    print_table(f"{options.weights}: new tokens a second, of all clients together", table)
