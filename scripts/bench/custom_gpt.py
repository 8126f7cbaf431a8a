"""custom_gpt against CTranslate2, transformers and llama.cpp: tokens a second, and divergence.

Every contender samples from the 50 likeliest tokens and ignores end-of-text. Ours is timed through
the handler, from text to text; the peers start from token ids and end with them.
With --chat, it times a chat model through the servers instead: see chat.py.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from bench import chat
from bench import custom_gpt_llama as llama
from bench.harness import (
    Contender,
    Running,
    alternate,
    print_table,
    read_table,
    started,
    worth_timing,
)

# Sequences, prompt tokens, and length with the prompt.
CASES = {
    "4 to 32": (4, 8, 32),
    "4 to 128": (4, 8, 128),
    "1 to 128": (1, 8, 128),
    "4, prompt of 512, 32 more": (4, 512, 544),
}
# Prompt tokens, and tokens then scored, for each passage.
PASSAGES = [(8, 128), (8, 128), (128, 128), (128, 128)] * 2
_ENGINES = "bench.custom_gpt_engines"


def contenders(weights: str) -> dict[str, Contender]:
    def ours(name: str, dtype: str) -> Contender:
        return Contender(name, f"{_ENGINES}:ours", {"weights": weights}, {"DTYPE": dtype})

    def peer(engine: str, name: str, precision: str) -> Contender:
        settings = {"weights": weights, "precision": precision}
        return Contender(f"{name} {precision}", f"{_ENGINES}:{engine}", settings, peer=True)

    return {
        "ours": ours("ours", "auto"),
        "ours-float32": ours("ours, DTYPE=float32", "float32"),
        "ctranslate2": peer("ctranslate2", "CTranslate2", "int8"),
        "float32": peer("stock", "transformers", "float32"),
        "bfloat16": peer("stock", "transformers", "bfloat16"),
    }


def real_texts(data: Path) -> list[str]:
    """Read sentences and job adverts."""
    spoken = read_table(data / "speech" / "en" / "manifest.tsv")
    adverts = read_table(data / "jobs" / "sentences.tsv")[:2000]
    return [
        " ".join(row["text"] for row in spoken if row["file"].startswith("common_voice")),
        " ".join(
            row["text"] for row in adverts if len(row["text"]) > 60 and "<" not in row["text"]
        ),
    ]


def _tokens(weights: str, texts: list[str]) -> list[list[int]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(weights)
    return [tokenizer(text, truncation=True, max_length=1024).input_ids for text in texts]


def _speeds(running: list[Running], tokens: list[int], case: str, runs: int) -> dict[str, float]:
    sequences, prompt, length = CASES[case]
    task = {"sequences": sequences, "new": length - prompt}
    tasks = [task | {"prompt": tokens[8 * run :][:prompt]} for run in range(runs)]
    records = alternate(running, tasks, tasks[0] | {"new": 2})
    wanted = sequences * (length - prompt)
    for name, record in records.items():
        if set(record.replies) != {wanted}:
            raise SystemExit(f"{name} generated {record.replies} tokens, not {wanted}")
    return {name: wanted / statistics.median(record.seconds) for name, record in records.items()}


def _log_probabilities(one: Running, texts: list[list[int]]) -> tuple[np.ndarray, list[int]]:
    parts, targets = [], []
    with tempfile.TemporaryDirectory() as folder:
        for number, (prompt, scored) in enumerate(PASSAGES):
            passage = texts[number % len(texts)][256 * (number // 2) :][: prompt + scored]
            one.ask({"score": passage[:-1], "start": prompt, "file": f"{folder}/scores.npy"})
            parts.append(np.load(f"{folder}/scores.npy").astype(np.float64))
            targets += passage[prompt:]
    logits = np.concatenate(parts)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True)), targets


def _accuracy(running: list[Running], reference: Running, texts: list[list[int]]) -> list[Any]:
    exact, targets = _log_probabilities(reference, texts)
    rows = []
    for one in running:
        scores = exact if one is reference else _log_probabilities(one, texts)[0]
        excess = (exact - scores)[np.arange(len(targets)), targets].mean()
        rows.append(
            {
                "Engine": one.contender.name,
                "KL": f"{(np.exp(exact) * (exact - scores)).sum(-1).mean():.4f}",
                "Perplexity": f"{np.expm1(excess):+.1%}",
            }
        )
    return rows


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="openai-community/gpt2")
    parser.add_argument("--runs", type=int, default=3, help="0 measures only accuracy")
    parser.add_argument("--only", nargs="+", choices=list(contenders("")), help="ours goes first")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--no-accuracy", action="store_true")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    return parser.parse_known_args(arguments)[0]


def main(data: Path, arguments: list[str]) -> None:
    if "--chat" in arguments:
        return chat.main(arguments)
    options = _parse(arguments)
    texts = real_texts(data)
    tokens = _tokens(options.weights, texts)
    known = contenders(options.weights)
    names = [*(options.only or worth_timing(known)), *([] if options.no_accuracy else ["float32"])]
    with started(known[name] for name in dict.fromkeys(names)) as running:
        if options.runs:
            _report_speed(running, tokens[1], options)
        if not options.no_accuracy:
            reference = next(one for one in running if one.contender is known["float32"])
            rows = _accuracy(running, reference, tokens)
            if options.llama_cpp:
                rows.append(llama.accuracy(options.llama_cpp, options.weights, texts))
            print_table(f"{options.weights}: next-token distribution against float32", rows)


def _report_speed(running: list[Running], tokens: list[int], options: argparse.Namespace) -> None:
    rows: dict[str, dict[str, Any]] = {}
    for case in options.cases:
        speeds = _speeds(running, tokens, case, options.runs)
        if options.llama_cpp:
            speeds[llama.NAME] = llama.speed(
                options.llama_cpp, options.weights, *CASES[case], options.runs
            )
        first = speeds[running[0].contender.name]
        for name, speed in speeds.items():
            rows.setdefault(name, {"Engine": name})[case] = f"{speed:.0f} ({first / speed:.1f}x)"
    for one in running:
        rows[one.contender.name]["Start, s"] = f"{one.record.startup_seconds:.1f}"
    title = f"{options.weights}: new tokens a second (and the first row's lead)"
    print_table(title, list(rows.values()))
    if running[0].contender.name == "ours":
        print_table("Memory traffic of our step", running[0].ask({"bandwidth": True})[0])
