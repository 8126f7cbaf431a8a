"""Each model beside its peer on a GPU, at real sizes. It needs no data and no network.

The weights are random, so each side writes a fixed number of tokens, and nothing is said of
accuracy: the tests marked `gpu` hold that.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench import servers
from bench.harness import CACHE, ROOT, Contender, alternate, load_handler, print_table, started

Rows = Iterator[dict[str, Any]]

_CLIP = ROOT / "whisper_fr" / "samples" / "conf-onlyperson.flac"
_CLIP_TOKENS, _WINDOW_TOKENS, _BEAMS = 24, 100, 6
_PROMPTS, _NEW_TOKENS, _CLIENTS = 64, 128, 32
_RUNS = 3


def our_whisper(weights: str) -> Callable[[Any], float]:
    from dataclasses import replace

    from shared.options import Parameters

    handler = load_handler("whisper_fr", weights)
    default = replace(handler.read_options(Parameters({})), retries=False, beams=_BEAMS)

    def transcribe(task: tuple[str, int]) -> float:
        options = replace(default, max_new_tokens=task[1])
        return float(
            handler.pipeline.start(Path(task[0]).read_bytes(), options).result()[0].seconds
        )

    return transcribe


def faster_whisper(weights: str, device: str) -> Callable[[Any], int]:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    precision = "float16" if device == "cuda" else "int8"
    pipeline = BatchedInferencePipeline(WhisperModel(weights, device, compute_type=precision))
    options = {"language": "en", "beam_size": _BEAMS, "batch_size": 16}
    return lambda task: len(
        list(pipeline.transcribe(task[0], max_new_tokens=task[1], **options)[0])
    )


def our_gpt(weights: str) -> Callable[[list[str]], int]:
    handler = load_handler("custom_gpt", weights)
    parameters = {"num_return_sequences": 1, "max_new_tokens": _NEW_TOKENS, "ignore_eos": True}
    return lambda prompts: len(handler({"inputs": prompts, "parameters": parameters}))


def stock_gpt(weights: str, device: str, dtype: str) -> Callable[[list[str]], int]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(weights)
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=dtype).to(device)
    model.generation_config.eos_token_id = None

    def generate(prompts: list[str]) -> int:
        ids = tokenizer(prompts, return_tensors="pt").input_ids.to(device)
        return len(model.generate(ids, do_sample=True, max_new_tokens=_NEW_TOKENS).tolist())

    return generate


def _race(contenders: list[Contender], tasks: dict[str, Any]) -> Rows:
    with started(contenders) as running:
        for work, task in tasks.items():
            records = alternate(running, [task] * _RUNS, task)
            ours, peer = (statistics.median(record.seconds) for record in records.values())
            timed = {"Ours, s": f"{ours:.3f}", "Peer": contenders[1].name, "Peer, s": f"{peer:.3f}"}
            yield {"Work": work, **timed, "Times as fast": f"{peer / ours:.2f}"}


def _sentences(count: int, shortest: int, longest: int) -> list[str]:
    from bench.random_models import made_up_words

    draw, words = random.Random(0), list(itertools.islice(made_up_words(), 10_000))
    return [" ".join(draw.choices(words, k=draw.randint(shortest, longest))) for _ in range(count)]


def _whisper(weights: str, device: str, scale: float) -> Rows:
    import numpy as np
    import soundfile

    from bench.speech import faster_whisper_weights

    (samples, rate), minutes, long = soundfile.read(_CLIP), 30 * scale, CACHE / "repeated.flac"
    soundfile.write(long, np.resize(samples, round(minutes * 60 * rate)), rate)
    peer = {"weights": faster_whisper_weights(weights), "device": device}
    contenders = [
        Contender("ours", "bench.gpu:our_whisper", {"weights": weights}, {"DEVICE": device}),
        Contender("faster-whisper", "bench.gpu:faster_whisper", peer, peer=True),
    ]
    tasks = {
        "A clip": (str(_CLIP), _CLIP_TOKENS),
        f"{minutes:g} minutes": (str(long), _WINDOW_TOKENS),
    }
    yield from _race(contenders, tasks)
    launched, request = (
        time.perf_counter(),
        servers.transcription_request(_CLIP.read_bytes(), max_new_tokens="4"),
    )
    with servers.listening(servers.our_server("whisper_fr", weights), {"DEVICE": device}) as port:
        servers.send_all(port, [request], 1)
        seconds = time.perf_counter() - launched
    yield {"Work": "From launch to the first reply", "Ours, s": f"{seconds:.1f}"}


def _classifier(weights: str, device: str, scale: float) -> Rows:
    engines, texts = "bench.bert_oja_skillless_engines", _sentences(round(50_000 * scale), 3, 45)
    dtype, batch = ("float16", 256) if device == "cuda" else ("float32", 32)
    peer = {"weights": weights, "dtype": dtype, "batch": batch, "device": device}
    contenders = [
        Contender("ours", f"{engines}:ours", {"weights": weights}, {"DEVICE": device}),
        Contender("sorted transformers", f"{engines}:sorted_transformers", peer, peer=True),
    ]
    yield from _race(contenders, {f"{len(texts):,} sentences": texts})
    requests = [servers.json_request({"inputs": text}) for text in texts[: len(texts) // 10]]
    command = servers.our_server("bert_oja_skillless", weights)
    with servers.listening(command, {"DEVICE": device}) as port:
        start = time.perf_counter()
        servers.send_all(port, requests, _CLIENTS)
        seconds = time.perf_counter() - start
    work = f"{len(requests):,} sentences, one a request, from {_CLIENTS} clients"
    yield {"Work": work, "Ours, s": f"{seconds:.3f}"}


def _gpt(weights: str, device: str, scale: float) -> Rows:
    prompts = [f" {text}" for text in _sentences(max(2, round(_PROMPTS * scale)), 8, 8)]
    peer = {
        "weights": weights,
        "device": device,
        "dtype": "bfloat16" if device == "cuda" else "float32",
    }
    contenders = [
        Contender("ours", "bench.gpu:our_gpt", {"weights": weights}, {"DEVICE": device}),
        Contender("transformers", "bench.gpu:stock_gpt", peer, peer=True),
    ]
    tasks = {f"{_NEW_TOKENS} tokens, batch of {n}": prompts[:n] for n in (1, len(prompts))}
    yield from _race(contenders, tasks)


def main(data: Path, arguments: list[str]) -> None:
    import torch

    from bench.random_models import random_model

    parts = {"whisper": _whisper, "classifier": _classifier, "gpt": _gpt}
    parser = argparse.ArgumentParser(prog="bench gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--dry-run", action="store_true", help="small models, on the CPU")
    options = parser.parse_args(arguments)
    device, size, scale = ("cpu", "small", 0.02) if options.dry_run else ("cuda", "real", 1)
    if not (options.dry_run or torch.cuda.is_available()):
        print("torch sees no GPU, so its benchmark is left out. --dry-run tries it on the CPU")
        return
    name = "a dry run" if options.dry_run else torch.cuda.get_device_name()
    for kind in options.only:
        print_table(f"{kind}, {name}", list(parts[kind](random_model(kind, size), device, scale)))
