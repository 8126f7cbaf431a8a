"""The classifier against length-sorted transformers and the handler that it replaces."""

import argparse
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from bench.bert_oja_skillless_engines import MAX_LENGTH
from bench.harness import (
    CACHE,
    OPENVINO_PYTHON,
    Contender,
    Running,
    alternate,
    print_table,
    read_table,
    started,
    worth_timing,
)

_ENGINES = "bench.bert_oja_skillless_engines"
_SMALL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_BASE = "google-bert/bert-base-uncased"
_MODERN = "answerdotai/ModernBERT-base"
_TINY = "cross-encoder/ms-marco-MiniLM-L6-v2"
_SIZES = ("small", "base", "modernbert")
_PARTS = ("file", "distinct", "latency", "scale")
_OURS = {
    "ours": {},
    "ours-int8": {"DTYPE": "int8"},
    "ours-first-pass": {"RESCORE": "0"},
    "ours-bfloat16": {"DTYPE": "bfloat16"},
    "ours-float32": {"DTYPE": "float32", "BACKEND": "torch"},
    "ours-onnx": {"BACKEND": "onnx"},
}
_ENGINE_NAMES = (*_OURS, "bfloat16", "float32", "openvino", "openvino-int8", "original")
_SLICE = 1024  # the original is too slow for more


def _contender(name: str, weights: str, batch: int) -> Contender:
    settings: dict[str, Any] = {"weights": weights}
    if name in _OURS:
        return Contender(name, f"{_ENGINES}:ours", settings, _OURS[name])
    if name == "original":
        settings["graph"] = str(CACHE / f"{Path(weights).name}.onnx")
        return Contender(name, f"{_ENGINES}:original", settings, peer=True)
    if name.startswith("openvino"):
        settings |= {"batch": batch, "quantized": name.endswith("int8")}
        return Contender(name, f"{_ENGINES}:sorted_openvino", settings, python=OPENVINO_PYTHON)
    settings |= {"dtype": name, "batch": batch}
    label = f"transformers {name}, {batch} a batch"
    return Contender(label, f"{_ENGINES}:sorted_transformers", settings, peer=True)


def _contenders(weights: str, chosen: argparse.Namespace) -> list[Contender]:
    """Only transformers is tried at each batch size."""
    return [
        _contender(name, weights, batch)
        for name in chosen.engines
        for batch in (chosen.batch if name in ("bfloat16", "float32") else chosen.batch[:1])
    ]


def _base_sized() -> str:
    folder = CACHE / "bert-base-random-head"
    if not (folder / "model.safetensors").exists():
        settings = {"weights": _BASE, "folder": str(folder)}
        with started([Contender("BERT-base", f"{_ENGINES}:with_head", settings, peer=True)]):
            pass
    return str(folder)


def _modernbert(labels: dict[str, int]) -> tuple[str, list[str]]:
    """Its folder, and the sentences to measure. A random head's scores would barely move.

    The head is trained on every sixth distinct sentence, and none of those is measured.
    """
    folder, texts = CACHE / "modernbert-base-trained-head", list(labels)
    if not (folder / "model.safetensors").exists():
        settings = {"weights": _MODERN, "folder": str(folder)}
        trainer = Contender("ModernBERT", f"{_ENGINES}:with_trained_head", settings, peer=True)
        with started([trainer]) as (training,):
            training.ask({text: labels[text] for text in texts[1::6]})
    return str(folder), texts[::2]


def _reference(weights: str, texts: list[str]) -> dict[str, list[float]]:
    """Float32 transformers' scores, which take minutes, and so are kept."""
    file = CACHE / f"{Path(weights).name}-scores.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    if missing := [text for text in dict.fromkeys(texts) if text not in known]:
        with started([_contender("float32", weights, 32)]) as (stock,):
            known.update(zip(missing, stock.ask(missing)[0], strict=True))
        file.write_text(json.dumps(known))
    return known


def _spread(texts: list[str], count: int | None) -> list[str]:
    """Evenly spaced rows, since the file's start has shorter sentences than the rest."""
    count = min(count or len(texts), len(texts))
    return [texts[index * len(texts) // count] for index in range(count)]


def _accuracy(scores: Any, expected: Any) -> dict[str, str]:
    errors = np.abs(np.subtract(scores, expected)).max(-1)
    equal = np.argmax(scores, -1) == np.argmax(expected, -1)
    return {
        "within 0.02": f"{np.mean(errors <= 0.02):.2%}",
        "largest change": f"{errors.max():.4f}",
        "labels equal": f"{equal.mean():.2%}",
    }


def _requests(weights: str, texts: list[str], count: int) -> list[list[str]]:
    """Engines take turns on short requests, since a machine's speed can drift within seconds.

    The texts are first sorted by length, so that engines form the batches of one whole request.
    """
    tokenizer = AutoTokenizer.from_pretrained(weights)
    ids = tokenizer(texts, truncation=True, max_length=MAX_LENGTH).input_ids
    ordered = [text for _, text in sorted(zip(map(len, ids), texts, strict=True))]
    size = math.ceil(len(texts) / count / 64) * 64
    return [ordered[start : start + size] for start in range(0, len(texts), size)]


def _throughput(
    running: Sequence[Running],
    texts: list[str],
    requests: list[list[str]],
    reference: dict[str, Any],
) -> list[dict[str, Any]]:
    slow = [one for one in running if one.contender.name == "original"]
    quick = [one for one in running if one not in slow]
    rows: list[dict[str, Any]] = []
    rates = []
    for group, tasks in ((quick, requests), (slow, [_spread(texts, _SLICE)])):
        asked = [text for task in tasks for text in task]
        for name, record in (alternate(group, tasks, _spread(texts, 32)) if group else {}).items():
            rates.append(len(asked) / sum(record.seconds))
            row = {"engine": name, "texts": len(asked), "a second": f"{rates[-1]:.1f}"}
            row["first row's lead"] = f"{rates[0] / rates[-1]:.2f}"
            if reference:
                row |= _accuracy(np.concatenate(record.replies), [reference[x] for x in asked])
            rows.append(row)
    return rows


def _latency(running: Sequence[Running], texts: list[str]) -> list[dict[str, Any]]:
    records = alternate(running, [[text] for text in _spread(texts, 40)], ["Warm up"])
    return [
        {"engine": name, "median ms": f"{statistics.median(record.seconds) * 1e3:.1f}"}
        for name, record in records.items()
    ]


def _scale(texts: list[str]) -> list[dict[str, Any]]:
    """Short texts and a small model, so that costs outside the model would show."""
    starts = _spread([" ".join(text.split()[:6]) for text in texts], 1000)
    rows = []
    with started([_contender("ours", _TINY, 0)]) as (ours,):
        ours.ask(starts)
        before = ours.record.peak_megabytes
        for count in (10_000, 100_000, 10_000):
            # Numbers below 100 are one token each, so all requests have the same mean length.
            task = [
                f"{n // 1000} {n % 100} {n // 100 % 10} {starts[n % 1000]}" for n in range(count)
            ]
            _, seconds = ours.ask(task)
            added = f"{ours.record.peak_megabytes - before:.0f}"
            rows.append({"texts": count, "seconds": f"{seconds:.2f}", "peak MB added": added})
    return rows


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--sizes", nargs="+", choices=_SIZES, default=_SIZES[:2])
    parser.add_argument(
        "--engines", nargs="+", choices=_ENGINE_NAMES, default=worth_timing(_ENGINE_NAMES)
    )
    parser.add_argument("--rows", type=int, help="evenly spaced rows, in place of the whole file")
    parser.add_argument("--requests", type=int, default=16, help="that the texts are sent in")
    parser.add_argument("--batch", nargs="+", type=int, default=[32], help="of transformers")
    return parser.parse_known_args(arguments)[0]


def _compare(size: str, table: list[dict[str, str]], chosen: argparse.Namespace) -> None:
    texts = [row["text"] for row in table]
    if size == "modernbert":
        weights, texts = _modernbert({row["text"]: int(row["has_skill"]) for row in table})
    else:
        weights = _SMALL if size == "small" else _base_sized()
    parts = {
        part: _spread(some, chosen.rows)
        for part, some in (("file", texts), ("distinct", list(dict.fromkeys(texts))))
        if part in chosen.parts
    }
    measured = [text for some in parts.values() for text in some]
    reference = {} if size == "base" else _reference(weights, measured)
    with started(_contenders(weights, chosen)) as running:
        for part, some in parts.items():
            rows = _throughput(running, some, _requests(weights, some, chosen.requests), reference)
            print_table(f"{Path(weights).name}: {part}", rows)
        if "latency" in chosen.parts:
            print_table(f"{Path(weights).name}: one sentence", _latency(running, texts))


def main(data: Path, arguments: list[str]) -> None:
    chosen = _parse(arguments)
    CACHE.mkdir(parents=True, exist_ok=True)
    table = read_table(data / "jobs" / "sentences.tsv")
    if set(chosen.parts) - {"scale"}:
        for size in chosen.sizes:
            _compare(size, table, chosen)
    if "scale" in chosen.parts:
        texts = [row["text"] for row in table]
        print_table(f"{Path(_TINY).name}: one request of distinct texts", _scale(texts))
