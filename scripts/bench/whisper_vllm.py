"""The server under load: beside faster-whisper and vLLM's own server, and for the classifier."""

import argparse
import functools
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench import servers, speech
from bench.harness import (
    THREADS,
    Contender,
    print_table,
    read_table,
    started,
)
from bench.joined_audio import join_clips
from bench.speech import Clip

Load = Callable[[Sequence[Clip]], Sequence[tuple[Any, float]]]  # each clip's reply and latency

_CLIENTS, _CLASSIFIER_CLIENTS = 8, 32
_ROUNDS = 2
_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def _over_http(port: int, **fields: str) -> Load:
    def load(clips: Sequence[Clip]) -> Sequence[tuple[Any, float]]:
        files = (clip.file.read_bytes() for clip in clips)
        requests = [servers.transcription_request(one, language="en", **fields) for one in files]
        return servers.send_all(port, requests, _CLIENTS)

    return load


def _compare(title: str, loads: dict[str, Load], clips: list[Clip], warm_up: list[Clip]) -> None:
    answers: dict[str, list[tuple[Any, float]]] = defaultdict(list)
    seconds: dict[str, float] = defaultdict(float)
    for load in loads.values():
        load(warm_up)
    rounds = [clips[number::_ROUNDS] for number in range(_ROUNDS)]
    for part in rounds:
        for name, load in loads.items():
            start = time.perf_counter()
            answers[name] += load(part)
            seconds[name] += time.perf_counter() - start
    references = [clip.text for part in rounds for clip in part]
    texts = {name: [reply["text"] for reply, _ in answers[name]] for name in loads}
    rows = []
    for name in loads:
        latencies = statistics.quantiles((latency for _, latency in answers[name]), n=20)
        rows.append(
            {
                "Engine": name,
                "Clips a second": f"{len(clips) / seconds[name]:.2f}",
                "Median, s": f"{latencies[9]:.2f}",
                "95th percentile, s": f"{latencies[18]:.2f}",
                "WER": f"{speech.error_rate(references, texts[name]):.1f}",
                "WER less ours (95%)": speech.paired_gap(
                    references, texts[name], next(iter(texts.values()))
                ),
            }
        )
    print_table(f"{title}, {len(clips)} English clips, {_CLIENTS} clients, greedy", rows)


def _beside_faster_whisper(port: int, weights: str, clips: list[Clip], warm_up: list[Clip]) -> None:
    settings = {"weights": speech.faster_whisper_weights(weights), "clients": _CLIENTS}
    factory = "bench.speech_contenders:faster_whisper_under_load"
    peers = [
        Contender(
            f"faster-whisper int8, {n} workers", factory, settings | {"workers": n}, peer=True
        )
        for n in sorted({1, THREADS})
    ]

    def ask(peer: Any, part: Sequence[Clip]) -> Any:
        return peer.ask([str(clip.file) for clip in part])[0]

    with started(peers) as running:
        loads = {"whisper_vllm, torch engine": _over_http(port)}
        loads |= {one.contender.name: functools.partial(ask, one) for one in running}
        _compare(weights, loads, clips, warm_up)


def _short_behind_long(port: int, clips: list[Clip]) -> None:
    clip = min(clips, key=lambda one: abs(one.seconds - 3))
    short = servers.transcription_request(clip.file.read_bytes(), language="en")
    count = next(n for n in range(len(clips)) if sum(one.seconds for one in clips[:n]) >= 600)
    long = servers.transcription_request(join_clips("ten-minutes", clips[:count])[0].read_bytes())
    alone = statistics.median(latency for _, latency in servers.send_all(port, [short] * 5, 1))
    rows = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(long)
        start = time.perf_counter()
        for _ in range(6):
            delay = time.perf_counter() - start
            ((_, latency),) = servers.send_all(port, [short], 1)
            rows.append({"Sent after, s": f"{delay:.1f}", "Times alone": f"{latency / alone:.1f}"})
            time.sleep(0.5)
    print_table(f"A {clip.seconds} s clip ({alone:.2f} s alone) behind a 10-minute file", rows)


def _beside_vllm(weights: str, clips: list[Clip], warm_up: list[Clip]) -> None:
    ours = servers.our_server("whisper_vllm", weights, servers.VLLM_PYTHON)
    settings = {"ENGINE": "vllm", "DTYPE": servers.CPU_DTYPE, "RETRIES": "0"}
    with (
        servers.listening(ours, servers.VLLM_ON_A_CPU | settings) as our_port,
        servers.vllm_listening(servers.VLLM_PYTHON, weights) as own_port,
    ):
        loads = {
            "whisper_vllm, vLLM engine": _over_http(our_port),
            "vLLM's server, json": _over_http(own_port, model=weights, temperature="0"),
        }
        _compare(weights, loads, clips, warm_up)


def _classifier(data: Path) -> None:
    table = read_table(data / "jobs" / "sentences.tsv")
    sentences = list(dict.fromkeys(row["text"] for row in table))[:3000]
    seconds = {"All in one request": 0.0, f"{_CLASSIFIER_CLIENTS} clients, one sentence each": 0.0}
    with servers.listening(servers.our_server("bert_oja_skillless", _CLASSIFIER), {}) as port:
        servers.send_all(port, [servers.json_request({"inputs": sentences[:200]})], 1)
        for part in (sentences[number::_ROUNDS] for number in range(_ROUNDS)):
            forms: list[Sequence[Any]] = [[part], part]
            for name, inputs in zip(seconds, forms, strict=True):
                requests = [servers.json_request({"inputs": one}) for one in inputs]
                start = time.perf_counter()
                servers.send_all(port, requests, min(len(requests), _CLASSIFIER_CLIENTS))
                seconds[name] += time.perf_counter() - start
    rows = [{"Load": name, "A second": f"{len(sentences) / s:.0f}"} for name, s in seconds.items()]
    print_table(f"{_CLASSIFIER}, {len(sentences)} distinct sentences", rows)


def main(data: Path, arguments: list[str]) -> None:
    parts = ["load", "fairness", "classifier", "vllm"]
    parser = argparse.ArgumentParser(prog="bench whisper_vllm")
    parser.add_argument("--weights", default="openai/whisper-base")
    parser.add_argument("--every", type=int, default=1, help="take one clip in this many")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args(arguments)
    english = speech.read_clips(data, "en")
    # vLLM remembers audio that it has seen, so the warm-up has clips of its own.
    clips, warm_up = english[:: options.every], speech.read_clips(data, "fr")[:2]
    if {"load", "fairness"} & set(options.parts):
        command = servers.our_server("whisper_vllm", options.weights)
        with servers.listening(command, {"ENGINE": "torch"}) as port:
            if "load" in options.parts:
                _beside_faster_whisper(port, options.weights, clips, warm_up)
            if "fairness" in options.parts:
                _short_behind_long(port, english)
    if "classifier" in options.parts:
        _classifier(data)
    if "vllm" in options.parts and servers.VLLM_PYTHON.exists():
        _beside_vllm(options.weights, clips, warm_up)
    elif "vllm" in options.parts:
        print("\nvLLM is left out: `make test-vllm` builds its environment")
