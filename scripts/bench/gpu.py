"""Each model beside its peers on a GPU, at real sizes. It needs no data and no network.

The weights are random, so each side writes a fixed number of tokens, and accuracy is the distance
of our scores from float32's.
"""

import argparse
import contextlib
import importlib.util
import itertools
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import servers
from bench.gpu_contenders import NEW_TOKENS
from bench.harness import CACHE, ROOT, Contender, Running, print_table, started

Rows = Iterator[dict[str, Any]]
Work = Callable[[], object]

_CLIP = ROOT / "whisper_fr" / "samples" / "conf-onlyperson.flac"
_CLIP_TOKENS, _WINDOW_TOKENS = 24, 100
_CLIENTS, _CLASSIFIER_CLIENTS = 64, 32
_RUNS, _LEAST_SECONDS = 3, 100
_ENGINES, _CLASSIFIERS = "bench.gpu_contenders", "bench.bert_oja_skillless_engines"


@dataclass(frozen=True)
class Setup:
    device: str
    size: str
    scale: float  # of each amount of work
    vllm: Path | None  # a Python that has it

    def weights(self, kind: str) -> str:
        from bench.random_models import random_model

        return random_model(kind, self.size, self.device)

    def ours(self, factory: str, **settings: Any) -> Contender:
        return Contender("ours", factory, settings, {"DEVICE": self.device})

    def our_server(self, folder: str, weights: str) -> contextlib.AbstractContextManager[int]:
        settings = {"DEVICE": self.device, "ENGINE": "torch", "RETRIES": "0"}
        return servers.listening(servers.our_server(folder, weights), settings)

    def vllm_server(self, weights: str) -> contextlib.AbstractContextManager[int]:
        """It and ours each take all of the card, so they run one after the other."""
        return servers.vllm_listening(self.vllm, weights, on_gpu=self.device == "cuda")


@contextlib.contextmanager
def _busy_shares(setup: Setup) -> Iterator[list[int]]:
    """nvidia-smi's samples of the time in which a kernel ran, in percent."""
    shares: list[int] = []
    if setup.device != "cuda":
        yield shares
        return
    query = ["--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms=100"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield shares
        finally:
            watcher.terminate()
        shares += map(int, filter(str.isdecimal, watcher.communicate()[0].split()))


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _time(setup: Setup, work: Work) -> tuple[float, str]:
    """The median seconds after a warm-up, and the device's busy share meanwhile."""
    work()
    with _busy_shares(setup) as shares:
        seconds = statistics.median(_seconds(work) for _ in range(_RUNS))
    return seconds, f"{statistics.fmean(shares):.0f}%" if len(shares) > 2 else ""


def _row(
    name: str, amount: float, ours: tuple[float, str], peer: tuple[str, float] | None = None
) -> dict[str, Any]:
    """`name` ends in the unit of `amount` a second."""
    row = {"Work": name, "Ours": f"{amount / ours[0]:,.0f}", "Device busy": ours[1]}
    if peer:
        row |= {"Peer": peer[0], "The peer's": f"{amount / peer[1]:,.0f}"}
        row["Times as fast"] = f"{peer[1] / ours[0]:.2f}"
    return row


def _asking(contender: Running, task: Any) -> Work:
    return lambda: contender.ask(task, settle=False)


def _sending(port: int, requests: Sequence[bytes], clients: int) -> Work:
    return lambda: servers.send_all(port, requests, clients)


def _error_row(setup: Setup, name: str, factory: str, weights: str, task: str) -> dict[str, Any]:
    checker = setup.ours(f"{_ENGINES}:{factory}", weights=weights, device=setup.device)
    checker.environment["CACHE_MEGABYTES"] = "1024"  # the float32 model needs the rest
    with started([checker]) as (running,):
        error = running.ask(task)[0]
    return {"Work": f"{name}: mean error of a log-probability", "Ours": f"{error:.4f}"}


def _sentences(count: int, shortest: int, longest: int) -> list[str]:
    from bench.random_models import made_up_words

    draw, words = random.Random(0), list(itertools.islice(made_up_words(), 10_000))
    return [" ".join(draw.choices(words, k=draw.randint(shortest, longest))) for _ in range(count)]


def _turbo(setup: Setup) -> Rows:
    import numpy as np
    import soundfile

    from bench.speech import faster_whisper_weights

    weights, (samples, rate), long = (
        setup.weights("whisper"),
        soundfile.read(_CLIP),
        CACHE / "long.flac",
    )
    request = servers.transcription_request(_CLIP.read_bytes(), max_new_tokens="4")
    launched = time.perf_counter()
    with servers.cold_triton_cache(), setup.our_server("whisper_fr", weights) as port:
        servers.send_all(port, [request], 1)
        seconds = time.perf_counter() - launched
    yield {"Work": "turbo: seconds from launch to the first reply", "Ours": f"{seconds:.1f}"}
    soundfile.write(long, np.resize(samples, round(3600 * setup.scale * rate)), rate)
    settings = {"weights": faster_whisper_weights(weights), "device": setup.device}
    peer = Contender("faster-whisper", f"{_ENGINES}:faster_whisper", settings, peer=True)
    works = {
        "a clip": (len(samples) / rate, (str(_CLIP), _CLIP_TOKENS)),
        f"{60 * setup.scale:g} minutes": (3600 * setup.scale, (str(long), _WINDOW_TOKENS)),
    }
    times = []
    for contender in setup.ours(f"{_ENGINES}:our_whisper", weights=weights), peer:
        with started([contender]) as (running,):
            times.append([_time(setup, _asking(running, task)) for _, task in works.values()])
    for (name, (amount, _)), ours, theirs in zip(works.items(), *times, strict=True):
        yield _row(f"turbo, {name}: times real time", amount, ours, (peer.name, theirs[0]))
    yield _error_row(setup, "turbo", "whisper_error", weights, str(_CLIP))


def _large_v3(setup: Setup) -> Rows:
    weights, count = setup.weights("whisper-large"), max(4, round(4 * _CLIENTS * setup.scale))

    def requests(**fields: str) -> list[bytes]:
        fields |= {"language": "en", "temperature": "0"}
        return [servers.transcription_request(_CLIP.read_bytes(), **fields)] * count

    with setup.our_server("whisper_vllm", weights) as port:
        ours = _time(setup, _sending(port, requests(), _CLIENTS))
    peer = None
    if setup.vllm:
        with setup.vllm_server(weights) as port:
            peer = "vLLM", _time(setup, _sending(port, requests(model=weights), _CLIENTS))[0]
    yield _row(f"large-v3, {_CLIENTS} clients: clips a second", count, ours, peer)


def _gpt(setup: Setup) -> Rows:
    weights, count = setup.weights("gpt"), max(4, round(2 * _CLIENTS * setup.scale))
    short, prompts = f" {_sentences(1, 8, 8)[0]}", [f" {one}" for one in _sentences(count, 70, 630)]
    body = {"model": weights, "max_tokens": NEW_TOKENS, "ignore_eos": True, "top_k": 50}
    alone, *many = (
        servers.json_request(body | {"prompt": one}, "/v1/completions") for one in (short, *prompts)
    )

    def times(server: contextlib.AbstractContextManager[int]) -> list[tuple[float, str]]:
        with server as port:
            return [_time(setup, _sending(port, some, _CLIENTS)) for some in ([alone], many)]

    ours = times(setup.our_server("custom_gpt", weights))
    peers: list[tuple[str, float] | None]
    if setup.vllm:
        peers = [("vLLM", seconds) for seconds, _ in times(setup.vllm_server(weights))]
    else:
        dtype = "float16" if setup.device == "cuda" else "float32"
        settings = {"weights": weights, "device": setup.device, "dtype": dtype}
        with started([Contender("", f"{_ENGINES}:stock_gpt", settings)]) as (stock,):
            peers = [("transformers", _time(setup, _asking(stock, short))[0]), None]
    yield _row("gpt2-medium, one sequence: tokens a second", NEW_TOKENS, ours[0], peers[0])
    name = f"gpt2-medium, {_CLIENTS} clients: tokens a second"
    yield _row(name, count * NEW_TOKENS, ours[1], peers[1])
    yield _error_row(setup, "gpt2-medium", "gpt_error", weights, prompts[0])


def _classifier(setup: Setup) -> Rows:
    import numpy as np

    weights, texts = setup.weights("classifier"), _sentences(round(50_000 * setup.scale), 3, 45)

    def stock(dtype: str) -> Contender:
        settings = {"weights": weights, "dtype": dtype, "batch": 256, "device": setup.device}
        return Contender("sorted transformers", f"{_CLASSIFIERS}:sorted_transformers", settings)

    peer = stock("float16" if setup.device == "cuda" else "float32")
    contenders = [setup.ours(f"{_CLASSIFIERS}:ours", weights=weights), peer, stock("float32")]
    with started(contenders) as running:
        ours, theirs = (_time(setup, _asking(one, texts)) for one in running[:2])
        *found, exact = (np.array(one.ask(texts[:1000])[0]) for one in running)
    yield _row("BERT-base, in bulk: sentences a second", len(texts), ours, (peer.name, theirs[0]))
    errors = [f"{np.abs(one - exact).max():.4f}" for one in found]
    name = "BERT-base: largest error of a score"
    yield {"Work": name, "Ours": errors[0], "Peer": peer.name, "The peer's": errors[1]}
    requests = [servers.json_request({"inputs": text}) for text in texts[: len(texts) // 20]]
    with setup.our_server("bert_oja_skillless", weights) as port:
        ours = _time(setup, _sending(port, requests, _CLASSIFIER_CLIENTS))
    yield _row(f"BERT-base, {_CLASSIFIER_CLIENTS} clients: sentences a second", len(requests), ours)


def _rows_within(seconds: int, parts: dict[str, Callable[[Setup], Rows]], setup: Setup) -> Rows:
    """Each part leaves some time for those after it, and one that fails costs no other."""

    def out_of_time(*_: object) -> None:
        raise TimeoutError("out of time")

    signal.signal(signal.SIGALRM, out_of_time)
    deadline = time.monotonic() + seconds
    for number, (name, part) in enumerate(parts.items()):
        kept = _LEAST_SECONDS * (len(parts) - number - 1)
        signal.alarm(max(1, int(deadline - time.monotonic() - kept)))
        try:
            yield from part(setup)
        except (Exception, SystemExit) as error:
            yield {"Work": f"{name} stopped: {error}"}
        signal.alarm(0)


def main(data: Path, arguments: list[str]) -> None:
    import torch

    # The quickest go first, and leave their time to the others.
    parts = {"classifier": _classifier, "turbo": _turbo, "gpt": _gpt, "large-v3": _large_v3}
    parser = argparse.ArgumentParser(prog="bench gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--dry-run", action="store_true", help="small models, on the CPU")
    parser.add_argument("--seconds", type=int, default=570, help="the most that it takes")
    parser.add_argument("--vllm", type=Path, help="a Python that has vLLM, if this one has none")
    options = parser.parse_args(arguments)
    if not (options.dry_run or torch.cuda.is_available()):
        print("torch sees no GPU, so its benchmark is left out. --dry-run tries it on the CPU")
        return
    vllm = options.vllm or (Path(sys.executable) if importlib.util.find_spec("vllm") else None)
    setup = Setup("cpu", "small", 0.02, vllm) if options.dry_run else Setup("cuda", "real", 1, vllm)
    card = "A dry run on the CPU" if options.dry_run else torch.cuda.get_device_name()
    rows = list(_rows_within(options.seconds, {name: parts[name] for name in options.only}, setup))
    print_table(f"{card}, torch {torch.__version__}, CUDA {torch.version.cuda}", rows)
