"""Our servers under load, alone or beside those of another checkout (`--against`).

Every time is the median of `--runs`, taken through the server, with the checkouts taking turns.
"""

import argparse
import base64
import contextlib
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import servers, speech
from bench.harness import CACHE, ROOT, print_table, read_table
from shared.checkpoints.locating import locate

Measure = Callable[[int], float]  # from a server's port to seconds

_GPT2 = "openai-community/gpt2"
_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_NEAR_FREE_STEPS = {96: 512, 50257: 64}  # by the size of the vocabulary


@dataclass(frozen=True)
class Setup:
    data: Path
    checkouts: dict[str, Path]
    runs: int
    whisper: str

    @contextlib.contextmanager
    def serving(self, folder: str, weights: str | Path) -> Iterator[dict[str, int]]:
        with contextlib.ExitStack() as stack:
            yield {
                name: stack.enter_context(
                    servers.listening(servers.our_server(root / folder, str(locate(weights))), {})
                )
                for name, root in self.checkouts.items()
            }

    def medians(self, ports: dict[str, int], measure: Measure) -> dict[str, float]:
        seconds: dict[str, list[float]] = {name: [] for name in ports}
        for run in range(self.runs + 1):  # the first warms up
            for name in list(ports)[:: -1 if run % 2 else 1]:
                seconds[name].append(measure(ports[name]))
        return {name: statistics.median(times[1:]) for name, times in seconds.items()}

    @functools.cached_property
    def sentences(self) -> list[str]:
        rows = read_table(self.data / "jobs" / "sentences.tsv")
        return list(dict.fromkeys(row["text"] for row in rows))

    @functools.cached_property
    def prompts(self) -> list[str]:
        starts = (" ".join(text.split()[:6]) for text in self.sentences if len(text.split()) > 6)
        return list(dict.fromkeys(starts))


def _timed(requests: Sequence[bytes], clients: int = 1) -> Measure:
    def measure(port: int) -> float:
        start = time.perf_counter()
        servers.send_all(port, requests, clients)
        return time.perf_counter() - start

    return measure


def _generate(inputs: Any, tokens: int, **parameters: Any) -> bytes:
    default = {"max_new_tokens": tokens, "num_return_sequences": 1, "ignore_eos": True}
    return servers.json_request({"inputs": inputs, "parameters": default | parameters})


def _ratio_rows(
    setup: Setup, ports: dict[str, int], base: Measure, cases: dict[str, Measure]
) -> list[dict[str, str]]:
    alone, rows = setup.medians(ports, base), []
    for case, measure in cases.items():
        seconds = setup.medians(ports, measure)
        cells = {n: f"{seconds[n] / alone[n]:.2f} ({seconds[n]:.2f} s)" for n in ports}
        rows.append({"Work": case} | cells)
    return rows


def fairness(setup: Setup) -> None:
    prompts, short = setup.prompts, _timed([_generate(setup.prompts[0], 16)])

    def behind_long_ones(port: int) -> float:
        with ThreadPoolExecutor() as pool:
            for prompt in prompts[1:5]:
                pool.submit(_timed([_generate(prompt, 600)]), port)
                time.sleep(0.25)
            return short(port)

    def one_after_another(port: int) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(16) as pool:
            for prompt in prompts[:16]:
                pool.submit(_timed([_generate(prompt, 64)]), port)
                time.sleep(0.02)
        return time.perf_counter() - start

    with setup.serving("custom_gpt", _GPT2) as ports:
        behind = "16 tokens, behind four requests of 600, over its time alone"
        rows = _ratio_rows(setup, ports, short, {behind: behind_long_ones})
        apart = "16 requests of 64 tokens, 20 ms apart, over one request with all 16"
        together = _timed([_generate(prompts[:16], 64)])
        rows += _ratio_rows(setup, ports, together, {apart: one_after_another})
    print_table("gpt2, one sequence a prompt", rows)


def _near_free_gpt(vocabulary: int, heads: int) -> Path:
    """One layer, 64 wide. Its arithmetic is next to nothing, which leaves the host's work."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    folder = CACHE / f"near-free-gpt-{vocabulary}-{heads}"
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 64, "n_head": heads, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary, **sizes)).save_pretrained(folder)
    if vocabulary == 96:
        characters = {"version": 1, "characters": [*map(chr, range(32, 127)), "\n"]}
        (folder / "characters.json").write_text(json.dumps(characters))
    return folder


def near_free(setup: Setup) -> None:
    prompts, rows = [f"Prompt {number}" for number in range(64)], []
    nucleus = {"top_k": 0, "top_p": 0.9}
    for vocabulary, heads, rule in ((96, 4, {}), (96, 1, {}), (50257, 4, {}), (50257, 4, nucleus)):
        generate: Callable[..., bytes] = functools.partial(
            _generate, tokens=_NEAR_FREE_STEPS[vocabulary], **rule
        )
        varied = [
            generate(prompt, seed=n, temperature=0.5 + n / 64, **{"top_k": 20 + n} | rule)
            for n, prompt in enumerate(prompts)
        ]
        cases = {"64 prompts": _timed([generate(prompts)]), "64 requests": _timed(varied, 64)}
        with setup.serving("custom_gpt", _near_free_gpt(vocabulary, heads)) as ports:
            found = _ratio_rows(setup, ports, _timed([generate(prompts[0])]), cases)
        model = {"Vocabulary": str(vocabulary), "Heads": str(heads), "Sampling": str(rule or "")}
        rows += [model | row for row in found]
    print_table("A near-free GPT, over one sequence's time", rows)


def _clip_requests(clips: Sequence[speech.Clip], **parameters: Any) -> list[bytes]:
    files = (base64.b64encode(clip.file.read_bytes()).decode() for clip in clips)
    return [servers.json_request({"inputs": one, "parameters": parameters}) for one in files]


def _transcriptions(clips: Sequence[speech.Clip]) -> list[bytes]:
    return [servers.transcription_request(one.file.read_bytes(), language="en") for one in clips]


def headline(setup: Setup) -> None:
    """The work behind each figure of the README, on fewer inputs."""
    french, english = speech.read_clips(setup.data, "fr"), speech.read_clips(setup.data, "en")
    fixed = {"max_new_tokens": 24, "min_new_tokens": 24}
    sentences = servers.json_request({"inputs": setup.sentences[:2000]})
    prompts = setup.prompts[:4]
    work: dict[str, tuple[str | Path, Measure]] = {
        "whisper_fr": (setup.whisper, _timed(_clip_requests(french[:12]))),
        "whisper_vllm": (setup.whisper, _timed(_transcriptions(english[::8]), clients=8)),
        "asr_llm": (
            setup.data / "asr_llm" / "mlp-whisper",
            _timed(_clip_requests(english[::20], **fixed)),
        ),
        "bert_oja_skillless": (_CLASSIFIER, _timed([sentences])),
        "custom_gpt": (
            _GPT2,
            _timed([_generate(p, n, num_return_sequences=4) for p in prompts for n in (24, 120)]),
        ),
    }
    rows = []
    for folder, (weights, measure) in work.items():
        with setup.serving(folder, weights) as ports:
            seconds = setup.medians(ports, measure)
        rows.append({"Folder": folder} | {name: f"{one:.2f}" for name, one in seconds.items()})
    print_table("The headline work, in seconds", rows)


def clients(setup: Setup) -> None:
    """One run each."""
    texts = [_generate(one, 16 * (1 + n % 4), seed=n) for n, one in enumerate(setup.prompts[:128])]
    english, french = (speech.read_clips(setup.data, language) for language in ("en", "fr"))
    work = {
        "custom_gpt": (_GPT2, texts, None),
        "whisper_vllm": (setup.whisper, _transcriptions(english[::2]), english[::2]),
        "whisper_fr": (setup.whisper, _clip_requests(french), french),
    }
    rows = []
    for folder, (weights, requests, clips) in work.items():
        with setup.serving(folder, weights) as ports:
            for count, (name, port) in itertools.product((8, 32), ports.items()):
                start = time.perf_counter()
                replies, latencies = zip(*servers.send_all(port, requests, count), strict=True)
                row = {"Folder": folder, "Clients": str(count), "Checkout": name}
                row["Requests a second"] = f"{len(requests) / (time.perf_counter() - start):.2f}"
                row["95th percentile, s"] = f"{statistics.quantiles(latencies, n=20)[18]:.2f}"
                if clips:
                    said = [clip.text for clip in clips], [reply["text"] for reply in replies]
                    row["WER"] = f"{speech.error_rate(*said):.1f}"
                rows.append(row)
    print_table("Many clients", rows)


def start_up(setup: Setup) -> None:
    """From launching the server to its first reply, with the weights in the page cache."""
    first = _timed(_clip_requests(speech.read_clips(setup.data, "fr")[:1]))
    roots, weights = list(setup.checkouts.values()), str(locate(setup.whisper))

    def launch(number: int) -> float:
        start = time.perf_counter()
        with servers.listening(
            servers.our_server(roots[number] / "whisper_fr", weights), {}
        ) as port:
            first(port)
            return time.perf_counter() - start

    seconds = setup.medians({name: n for n, name in enumerate(setup.checkouts)}, launch)
    row = {"Weights": setup.whisper} | {name: f"{one:.2f}" for name, one in seconds.items()}
    print_table("Seconds from launch to the first reply", [row])


def main(data: Path, arguments: list[str]) -> None:
    parts = {part.__name__: part for part in (fairness, near_free, headline, clients, start_up)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="the root of another checkout")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--whisper", default="openai/whisper-base")
    options = parser.parse_known_args(arguments)[0]
    checkouts = {"This checkout": ROOT} | (
        {"The other": options.against} if options.against else {}
    )
    for name in options.parts:
        parts[name](Setup(data, checkouts, options.runs, options.whisper))
