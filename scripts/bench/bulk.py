"""`endpoint-handlers run` on Parquet: its rate and memory, a second day's run, and Ray."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.harness import Contender, load_handler, print_table, read_table, started

_FOLDER = "bert_oja_skillless"
_QUICK = "cross-encoder/ms-marco-MiniLM-L6-v2"  # the quicker the model, the more `run` shows
_STAND_IN = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_LARGEST_REQUEST = 100_000
_SENTENCES_IN_AN_ADVERT = 25
_EACH = ("--each", "sentence", "--keep", "id")
# A child's peak starts at its parent's size, so a small process stands between.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def direct(weights: str) -> Callable[[list[str]], list[float]]:
    handler = load_handler(_FOLDER, weights)
    return lambda texts: [scores[0]["score"] for scores in handler({"inputs": texts})]


def _sentences(data: Path) -> list[str]:
    return list(dict.fromkeys(row["text"] for row in read_table(data / "jobs" / "sentences.tsv")))


def _words(data: Path) -> list[str]:
    return [word.lower() for text in _sentences(data) for word in text.split() if word.isalpha()]


def short_texts(data: Path, count: int, length: int = 4) -> list[str]:
    """All distinct, since the handler scores a request's repeats once."""
    words, draw, texts = _words(data), random.Random(0), dict[str, None]()
    while len(texts) < count:
        texts[" ".join(draw.choices(words, k=length))] = None
    return list(texts)


def adverts(data: Path, count: int) -> list[str]:
    """Lines of real sentences. Each has one word changed, so that few are repeats."""
    sentences, words, draw = _sentences(data), _words(data), random.Random(0)

    def lines() -> Iterator[str]:
        for sentence in draw.choices(sentences, k=_SENTENCES_IN_AN_ADVERT):
            own = sentence.split() or [""]
            own[len(own) // 2] = draw.choice(words)
            yield " ".join(own)

    return ["\n\n".join(lines()) for _ in range(count)]


def _shard(file: Path, texts: list[str]) -> Path:
    file.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), file)
    return file


def _run(source: Path, out: Path, weights: str, *options: Any) -> tuple[float, float]:
    """The whole process's seconds and peak megabytes."""
    program = Path(sys.executable).with_name("endpoint-handlers")
    line = [program, "run", _FOLDER, source, "--weights", weights, "--out", out, "--overwrite"]
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", _PEAK, *map(str, [*line, *options])])
    return time.perf_counter() - start, int(peak) / 1024


def _handler(texts: list[str], weights: str) -> tuple[list[float], float]:
    with started([Contender("handler", "bench.bulk:direct", {"weights": weights})]) as (handler,):
        starts = range(0, len(texts), _LARGEST_REQUEST)
        answers = [handler.ask(texts[start : start + _LARGEST_REQUEST]) for start in starts]
    return [score for reply, _ in answers for score in reply], sum(taken for _, taken in answers)


def _figures(name: str, rows: int, seconds: float, peak: float | None = None) -> dict[str, Any]:
    row = {"": name, "Rows": f"{rows:,}", "Seconds": f"{seconds:.1f}"}
    return row | {
        "Rows a second": f"{rows / seconds:,.0f}",
        "Peak, MB": round(peak) if peak else "",
    }


def _rate(data: Path, folder: Path, weights: str | None) -> None:
    weights, texts, out = weights or _QUICK, short_texts(data, 100_000), folder / "out.parquet"
    startup, _ = _run(_shard(folder / "one.parquet", texts[:1]), out, weights)
    seconds, peak = _run(_shard(folder / "in.parquet", texts), out, weights)
    expected, alone = _handler(texts, weights)
    rows = [
        _figures("The handler, once loaded", len(texts), alone),
        _figures("run, less a run of one row", len(texts), seconds - startup),
        _figures("run, from start to exit", len(texts), seconds, peak),
    ]
    print_table(f"Short texts through {weights}", rows)
    gap = np.abs(pq.read_table(out)["score_LABEL_0"].to_numpy() - expected).max()
    print(f"\nThe largest difference in a score is {gap:.6f}.")


def _overhead(data: Path, folder: Path, _: str | None) -> None:
    from bench.host import _near_free_bert

    weights, texts, out = _near_free_bert(), short_texts(data, 2_000_000), folder / "out.parquet"
    few = texts[: len(texts) // 10]
    rows = [_figures("The handler, once loaded", len(few), _handler(few, weights)[1])]
    for part in (few, texts):
        source = _shard(folder / "in.parquet", part)
        rows.append(_figures("run, from start to exit", len(part), *_run(source, out, weights)))
    start, file = time.perf_counter(), pq.ParquetFile(source)
    with pq.ParquetWriter(out, file.schema_arrow, compression="zstd") as writer:
        for batch in file.iter_batches():
            writer.write_batch(batch)
    rows.append(_figures("pyarrow, reading and writing", len(texts), time.perf_counter() - start))
    print_table("Short texts through a near-free BERT", rows)


def _cache(data: Path, folder: Path, weights: str | None) -> None:
    weights, count = weights or _STAND_IN, 500
    texts = adverts(data, count + count // 100)
    old = [text for number, text in enumerate(texts) if number % 101]
    days = [_shard(folder / f"{day}.parquet", one) for day, one in enumerate((old, texts))]
    cached, plain = folder / "cached.parquet", folder / "plain.parquet"
    options = (*_EACH, "--cache", folder / "cache.db")
    first, second = (_run(day, cached, weights, *options)[0] for day in days)
    without, _ = _run(days[1], plain, weights, *_EACH)
    rows = [
        _figures("The first run", len(old), first),
        _figures("With 1% more, from the cache", len(texts), second),
        _figures("The same, with no cache", len(texts), without),
    ]
    print_table(f"Adverts through {weights}", rows)
    ours, theirs = pq.read_table(cached), pq.read_table(plain)
    scores = [name for name in ours.column_names if name.startswith("score")]
    gap = max(np.abs(ours[name].to_numpy() - theirs[name].to_numpy()).max() for name in scores)
    print(f"\nThe same bytes: {cached.read_bytes() == plain.read_bytes()}.")
    print(f"The same but for scores: {ours.drop_columns(scores) == theirs.drop_columns(scores)}.")
    print(f"The largest difference in a score, of {len(ours):,} sentences', is {gap:.6f}.")
    print(f"The cache holds {(folder / 'cache.db').stat().st_size / len(texts):,.0f} B an advert.")


def _ray(data: Path, folder: Path, weights: str | None) -> None:
    weights, shards, size, rows = weights or _STAND_IN, 10, 12, []
    texts = adverts(data, shards * size)
    for number in range(shards):
        _shard(folder / f"in/{number}.parquet", texts[number * size : (number + 1) * size])
    for workers in (1, 2):
        out = folder / f"out-{workers}"
        address = os.environ.get("RAY_ADDRESS", "local")
        seconds, _ = _run(
            folder / "in", out, weights, *_EACH, "--ray", address, "--workers", workers
        )
        # Each worker's first shard waits for Ray and for the model.
        ends = sorted(file.stat().st_mtime for file in out.iterdir())[workers - 1 :]
        rate = size * (len(ends) - 1) / (ends[-1] - ends[0])
        sentences = pq.read_table(out).num_rows / len(texts)
        row = {"Workers": workers, "Seconds in all": f"{seconds:.1f}"}
        rows.append(row | {"Adverts a second": f"{rate:.2f}", "Sentences": round(rate * sentences)})
    print_table(f"{len(texts)} adverts through {weights}, on workers of one core", rows)


_PARTS = {"rate": _rate, "overhead": _overhead, "cache": _cache, "ray": _ray}


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=_PARTS, action="append", help="`ray` needs that extra")
    parser.add_argument("--weights")
    options = parser.parse_args(arguments)
    for part in options.part or ("rate", "overhead", "cache"):
        with tempfile.TemporaryDirectory() as folder:
            _PARTS[part](data, Path(folder), options.weights)
