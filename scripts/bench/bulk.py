"""`endpoint-handlers run` against the handler called directly: `python -m bench.bulk DATA`."""

import argparse
import csv
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bench.harness import (
    Contender,
    describe_machine,
    load_handler,
    print_table,
    read_table,
    started,
)

_FOLDER = "bert_oja_skillless"
_WEIGHTS = "cross-encoder/ms-marco-MiniLM-L6-v2"
_LARGEST_REQUEST = 100_000


def direct(weights: str) -> Callable[[list[str]], list[float]]:
    handler = load_handler(_FOLDER, weights)
    return lambda texts: [scores[0]["score"] for scores in handler({"inputs": texts})]


def short_texts(data: Path, count: int, length: int) -> list[str]:
    """All distinct, since the handler scores a request's repeats once."""
    rows = read_table(data / "jobs" / "sentences.tsv")
    words = [word.lower() for row in rows for word in row["text"].split() if word.isalpha()]
    draw, texts = random.Random(0), dict[str, None]()
    while len(texts) < count:
        texts[" ".join(draw.choices(words, k=length))] = None
    return list(texts)


def _command(texts: list[str], weights: str) -> tuple[list[float], float, float]:
    """Scores, and the whole process's seconds and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in.csv"), Path(folder, "out.csv")
        with source.open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream).writerows([("id", "text"), *enumerate(texts)])
        program = str(Path(sys.executable).with_name("endpoint-handlers"))
        line = [program, "run", _FOLDER, str(source), "--weights", weights, "--out", str(out)]
        start = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(program, line, os.environ), 0)
        seconds = time.perf_counter() - start
        if status:
            raise SystemExit("The run failed")
        with out.open(encoding="utf-8", newline="") as stream:
            scores = [float(row["score_LABEL_0"]) for row in csv.DictReader(stream)]
    return scores, seconds, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--words", type=int, default=4)
    parser.add_argument("--weights", default=_WEIGHTS)
    arguments = parser.parse_args()
    weights = arguments.weights
    texts = short_texts(arguments.data, arguments.rows, arguments.words)
    _, startup, _ = _command(texts[:1], weights)
    _, _, small_peak = _command(texts[: len(texts) // 10], weights)
    scores, seconds, peak = _command(texts, weights)
    with started([Contender("handler", "bench.bulk:direct", {"weights": weights})]) as (handler,):
        starts = range(0, len(texts), _LARGEST_REQUEST)
        answers = [handler.ask(texts[start : start + _LARGEST_REQUEST]) for start in starts]
    expected = [score for reply, _ in answers for score in reply]
    figures = {
        "handler": (sum(taken for _, taken in answers), handler.record.peak_megabytes),
        "run": (seconds - startup, peak),
    }
    rows = [
        {"": name, "s": f"{taken:.1f}", "rows/s": round(len(texts) / taken), "MB": round(memory)}
        for name, (taken, memory) in figures.items()
    ]
    print_table(f"{len(texts):,} rows on {describe_machine()}", rows)
    gap = max(abs(ours - theirs) for ours, theirs in zip(scores, expected, strict=True))
    print(f"\nA run of one row took {startup:.1f} s, which is left out.")
    print(f"A run of {len(texts) // 10:,} rows peaked at {small_peak:.0f} MB.")
    print(f"The largest difference in a score is {gap:.6f}.")


if __name__ == "__main__":
    main()
