"""The README's headline work through each handler, in this checkout and in others, taking turns."""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench import speech
from bench.harness import ROOT, Contender, alternate, load_handler, print_table, read_table, started
from bench.joined_audio import join_clips

Task = dict[str, Any]

_WHISPER = "openai/whisper-base"
_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def caller(folder: str, weights: str) -> Callable[[Task], float]:
    """Gives the seconds that a task's `inputs` take, after any file `behind` has run for one."""
    handler = load_handler(folder, weights)

    def run(task: Task) -> float:
        def ask(inputs: Any) -> None:
            content = Path(inputs).read_bytes() if task.get("files") else inputs
            handler({"inputs": content, "parameters": task.get("parameters", {})})

        with (
            ThreadPoolExecutor(1) as background,
            ThreadPoolExecutor(task.get("clients", 1)) as pool,
        ):
            if "behind" in task:
                background.submit(ask, task["behind"])
                time.sleep(1)
            start = time.perf_counter()
            list(pool.map(ask, task["inputs"]))
            return time.perf_counter() - start

    return run


def _work(data: Path) -> dict[tuple[str, str], dict[str, Task]]:
    """For each folder and its weights, the tasks by name."""
    french, english = (speech.read_clips(data, language) for language in ("fr", "en"))
    rows = read_table(data / "jobs" / "sentences.tsv")
    sentences = [text for text in dict.fromkeys(row["text"] for row in rows) if len(text) < 300]

    def clips(chosen: list[speech.Clip], **more: Any) -> Task:
        return {"inputs": [str(clip.file) for clip in chosen], "files": True} | more

    long = str(join_clips("regression", french[:40])[0])
    short = [min(english, key=lambda clip: abs(clip.seconds - 3))]
    tokens = {"max_new_tokens": 24, "min_new_tokens": 24}
    sampling = {"max_length": 128, "num_return_sequences": 4, "ignore_eos": True}
    return {
        ("whisper_fr", _WHISPER): {
            "12 short clips": clips(french[:12]),
            "A long recording": {"inputs": [long], "files": True},
        },
        ("whisper_vllm", _WHISPER): {
            "32 clips from 8 clients": clips(english[-32:], clients=8),
            "A 3 s clip alone": clips(short),
            "A 3 s clip behind a long recording": clips(short, behind=long),
        },
        ("asr_llm", str(data / "asr_llm" / "mlp-whisper")): {
            "8 clips in asr_llm": clips(english[-8:], parameters=tokens)
        },
        ("bert_oja_skillless", _CLASSIFIER): {"1,000 sentences": {"inputs": [sentences[:1000]]}},
        ("custom_gpt", "openai-community/gpt2"): {
            "Four sequences, twice": {"inputs": ["The history of"] * 2, "parameters": sampling}
        },
    }


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, nargs="*", default=[], help="other checkouts")
    parser.add_argument("--only", help="one folder")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args(arguments)
    roots, rows = [ROOT, *map(Path.resolve, options.against)], []
    for (folder, weights), tasks in _work(data).items():
        if options.only not in (None, folder):
            continue
        contenders = [
            Contender(
                str(root),
                "bench.regression:caller",
                {"folder": str(root / folder), "weights": weights},
                {"RAISE_ERRORS": "1"},
            )
            for root in roots
        ]
        with started(contenders) as running:
            for name, task in tasks.items():
                records = alternate(running, [task] * options.runs, task)
                medians = {root: statistics.median(one.replies) for root, one in records.items()}
                rows.append({"Work": name} | {root: f"{one:.3f}" for root, one in medians.items()})
    print_table(f"Seconds, as the median of {options.runs} runs", rows)
