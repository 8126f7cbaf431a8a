"""Clips, word error rates and peers' weights, for the speech benchmarks."""

import random
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jiwer

from bench.harness import CACHE, PEERS_PYTHON, read_table
from endpoint_handlers.bulk.references import plain_words

_RESAMPLES = 2000


@dataclass(frozen=True)
class Clip:
    file: Path
    seconds: float
    text: str


def read_clips(data: Path, language: str) -> list[Clip]:
    folder = data / "speech" / language
    rows = read_table(folder / "manifest.tsv")
    return [Clip(folder / row["file"], float(row["seconds"]), row["text"]) for row in rows]


def compare_words(reference: str, text: str) -> jiwer.WordOutput:
    return jiwer.process_words(" ".join(plain_words(reference)), " ".join(plain_words(text)))


def word_errors(references: Sequence[str], texts: Sequence[str]) -> list[int]:
    counts = (compare_words(*pair) for pair in zip(references, texts, strict=True))
    return [one.substitutions + one.deletions + one.insertions for one in counts]


def error_rate(references: Sequence[str], texts: Sequence[str]) -> float:
    words = sum(len(plain_words(reference)) for reference in references)
    return 100 * sum(word_errors(references, texts)) / words


def paired_gap(references: Sequence[str], texts: Sequence[str], others: Sequence[str]) -> str:
    """The difference in word error rate, with a 95% interval from resampling the clips."""
    errors = zip(word_errors(references, texts), word_errors(references, others), strict=True)
    clips = [
        (a - b, len(plain_words(text))) for (a, b), text in zip(errors, references, strict=True)
    ]

    def gap(sample: Sequence[tuple[int, int]]) -> float:
        return 100 * sum(extra for extra, _ in sample) / sum(words for _, words in sample)

    draw = random.Random(0)
    gaps = sorted(gap(draw.choices(clips, k=len(clips))) for _ in range(_RESAMPLES))
    tail = _RESAMPLES // 40
    return f"{gap(clips):+.1f} ({gaps[tail]:+.1f} to {gaps[-tail - 1]:+.1f})"


def faster_whisper_weights(model: str) -> str:
    """Converted by CTranslate2's own converter, once."""
    folder = CACHE / f"{Path(model).name}-ct2"
    if not (folder / "model.bin").exists():
        converter = PEERS_PYTHON.with_name("ct2-transformers-converter")
        options = ["--model", model, "--output_dir", str(folder), "--quantization", "int8"]
        copied = ["--copy_files", "tokenizer.json", "preprocessor_config.json"]
        subprocess.run([converter, *options, "--force", *copied], check=True)
    return str(folder)
