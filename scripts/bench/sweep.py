"""Each feature through the handler, the server and `run`, beside the plain request.

The large input is a hundred times the small one, so a cost that grows faster than its input
shows as a growth of over 100.
"""

import argparse
import base64
import functools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from bench.harness import CACHE, Contender, load_handler, print_table, read_table, started
from bench.joined_audio import join_clips
from bench.live_streams import Stream, speak_together
from bench.servers import json_request, listening, our_server, send_all
from bench.speech import read_clips
from endpoint_handlers.tables.formats import TABLE_FORMATS, write_table

_SIZES, _RUNS = (1, 100), 3
_INTERFACES = ("handler", "server", "run")
_PLAIN = "plain"
_KEYWORDS = "Karlsruhe, Montpellier, Nguyen, Saint-Exupéry, Zoë"


@dataclass(frozen=True)
class Feature:
    name: str
    inputs: Callable[[int], Any]  # from the size to a recording's path, or to texts
    parameters: dict[str, Any] = field(default_factory=dict)
    options: tuple[str, ...] = ()  # of `run`
    interfaces: tuple[str, ...] = _INTERFACES
    table: str = "jsonl"  # in which `run` gets its texts


def _speech(data: Path) -> Iterator[Feature]:
    clips = read_clips(data, "fr")
    files = {size: join_clips(f"sweep-{size}", clips[:size])[0] for size in _SIZES}

    def call(size: int) -> Path:
        """The same speech, with each half on a channel of its own."""
        samples, rate = soundfile.read(files[size])
        left = np.arange(len(samples)) < len(samples) // 2
        both = np.stack([samples * left, samples * ~left], 1)
        soundfile.write(file := CACHE / f"sweep-call-{size}.flac", both, rate)
        return file

    def turns(size: int) -> Stream:
        return Stream(clips[:size])

    recording, french = files.__getitem__, {"language": "fr"}
    yield Feature(_PLAIN, recording, french)
    yield Feature("no language", recording)
    yield Feature("multilingual", recording, {"multilingual": True})
    yield Feature("speakers", recording, french | {"speakers": True})
    yield Feature("channels", call, french | {"channels": "separate"})
    yield Feature("keywords", recording, french | {"keywords": _KEYWORDS})
    yield Feature("translation", recording, french | {"task": "translate"})
    yield Feature("subtitles", recording, french | {"response_format": "srt"})
    yield Feature("live turns", turns, interfaces=("server",))


def _classifying(data: Path) -> Iterator[Feature]:
    rows = read_table(data / "jobs" / "sentences.tsv")
    found = dict.fromkeys(row["text"].strip(" .") for row in rows if 20 < len(row["text"]) < 200)
    whole = [f"{one[0].upper()}{one[1:]}." for one in found]
    random.Random(0).shuffle(whole)

    def sentences(size: int) -> list[str]:
        return whole[: 10 * size]

    def adverts(joint: str) -> Callable[[int], list[str]]:
        return lambda size: [joint.join(whole[at : at + 10]) for at in range(0, 10 * size, 10)]

    split, each = {"split_sentences": True}, ("--each", "sentence")
    yield Feature(_PLAIN, sentences)
    yield Feature("sentence splitting", adverts(" "), split, each)
    yield Feature("HTML", adverts("</li><li>"), split | {"html": True}, each)
    for kind in TABLE_FORMATS:
        yield Feature(kind, sentences, interfaces=("run",), table=kind)


def _generating(data: Path) -> Iterator[Feature]:
    words = " ".join(clip.text.lower() for clip in read_clips(data, "en")).split()

    def prompt(size: int) -> list[str]:
        return [" ".join(words[: 8 * size])]

    def conversation(size: int) -> list[dict[str, str]]:
        return [{"role": "user", "content": prompt(size)[0]}]

    tokens = {"max_new_tokens": 16, "ignore_eos": True, "num_return_sequences": 1}
    scoring = tokens | {"details": True, "decoder_input_details": True}
    yield Feature(_PLAIN, prompt, tokens)
    yield Feature("scoring", prompt, scoring)
    yield Feature("chat", conversation, tokens, interfaces=("handler", "server"))


_WORK = {
    "whisper_vllm": ("openai/whisper-tiny", _speech),
    "bert_oja_skillless": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        _classifying,
    ),
    "custom_gpt": ("HuggingFaceTB/SmolLM2-135M-Instruct", _generating),
}

Timer = Callable[[Feature, Any], float]


def handler(folder: str, weights: str) -> Callable[[dict[str, Any]], None]:
    answer = load_handler(folder, weights)

    def ask(data: dict[str, Any]) -> None:
        answer(data | {"inputs": Path(data["file"]).read_bytes()} if "file" in data else data)

    return ask


def _through_server(port: int, feature: Feature, inputs: Any) -> float:
    if isinstance(inputs, Stream):
        start = time.perf_counter()
        speak_together(f"ws://127.0.0.1:{port}/v1/realtime?language=fr", [inputs], paced=False)
        return time.perf_counter() - start
    if isinstance(inputs, Path):
        inputs = base64.b64encode(inputs.read_bytes()).decode()
    request = json_request({"inputs": inputs, "parameters": feature.parameters})
    return send_all(port, [request], 1)[0][1]


def _through_run(folder: str, weights: str, feature: Feature, inputs: Any) -> float:
    """The whole command, with its start."""
    with tempfile.TemporaryDirectory() as scratch:
        source, out = inputs, Path(scratch, "out.txt")
        if not isinstance(inputs, Path):
            source, out = (Path(scratch, f"{name}.{feature.table}") for name in ("in", "out"))
            write_table(source, feature.table, ["text"], ({"text": one} for one in inputs))
        program = Path(sys.executable).with_name("endpoint-handlers")
        command: list[str | Path] = [program, "run", folder, source]
        command += ["--weights", weights, "--out", out, *feature.options]
        command += [f"-p{name}={json.dumps(value)}" for name, value in feature.parameters.items()]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start


def _rows(interface: str, timer: Timer, features: list[Feature]) -> Iterator[dict[str, Any]]:
    plain: list[float] = []
    for feature in (one for one in features if interface in one.interfaces):
        small, large = map(feature.inputs, _SIZES)
        if interface != "run":
            timer(feature, small)  # which loads what the feature needs
        runs = range(1 if interface == "run" else _RUNS)
        seconds = [statistics.median(timer(feature, one) for _ in runs) for one in (small, large)]
        plain = plain or seconds
        yield {
            "Interface": interface,
            "Feature": feature.name,
            "Small, s": round(seconds[0], 3),
            "Large, s": round(seconds[1], 2),
            "Growth": round(seconds[1] / seconds[0]),
            "Times plain, small": round(seconds[0] / plain[0], 2),
            "Times plain, large": round(seconds[1] / plain[1], 2),
        }


def _sweep(folder: str, features: list[Feature], interface: str) -> list[dict[str, Any]]:
    weights = _WORK[folder][0]
    if interface == "run":
        return [*_rows(interface, functools.partial(_through_run, folder, weights), features)]
    if interface == "server":
        with listening(our_server(folder, weights), {"ENGINE": "torch"}) as port:
            return [*_rows(interface, functools.partial(_through_server, port), features)]
    settings = {"folder": folder, "weights": weights}
    with started([Contender(folder, "bench.sweep:handler", settings)]) as (running,):

        def timer(feature: Feature, inputs: Any) -> float:
            given = {"file": str(inputs)} if isinstance(inputs, Path) else {"inputs": inputs}
            return running.ask(given | {"parameters": feature.parameters})[1]

        return [*_rows(interface, timer, features)]


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folders", nargs="+", choices=_WORK, default=list(_WORK))
    parser.add_argument("--interfaces", nargs="+", choices=_INTERFACES, default=_INTERFACES)
    parser.add_argument("--features", nargs="+", help="besides the plain request")
    options, _ = parser.parse_known_args(arguments)
    for folder in options.folders:
        weights, listed = _WORK[folder]
        wanted = options.features and {_PLAIN, *options.features}
        features = [one for one in listed(data) if not wanted or one.name in wanted]
        for interface in options.interfaces:
            print_table(f"{folder} with {weights}", _sweep(folder, features, interface))
