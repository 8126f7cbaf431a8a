"""asr_llm's engine beside stock transformers, with stopping off and equal new tokens."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.asr_llm_accuracy import PROMPT_TOKENS, STEPS
from bench.asr_llm_contenders import NEW_TOKENS
from bench.harness import (
    CACHE,
    Contender,
    Record,
    alternate,
    print_table,
    started,
    worth_timing,
)
from bench.speech import Clip, read_clips

_LIST = 16
_BASELINE = "transformers float32"
_TEXT_CHARACTERS = 6000


def _decoded(clips: Sequence[Clip]) -> list[str]:
    """Saved as samples, so that neither side's time includes decoding a file."""
    import librosa

    folder = CACHE / "asr_llm"
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"{clip.file.stem}.npy" for clip in clips]
    for clip, file in zip(clips, files, strict=True):
        if not file.exists():
            np.save(file, librosa.load(clip.file, sr=16_000, duration=30)[0])
    return list(map(str, files))


def _contenders(weights: Path) -> list[Contender]:
    settings = {"weights": str(weights)}
    stock = "bench.asr_llm_contenders:Stock"
    return [
        Contender(f"transformers {dtype}", stock, settings | {"dtype": dtype}, peer=True)
        for dtype in worth_timing(["float32", "bfloat16"])
    ] + [Contender("ours", "bench.asr_llm_contenders:ours", settings)]


def _clip_seconds(record: Record) -> float:
    outputs = [tokens for reply in record.replies for tokens in reply]
    assert all(len(tokens) == NEW_TOKENS for tokens in outputs)
    return sum(record.seconds) / len(outputs)


def _time(weights: Path, files: list[str], singles: int) -> None:
    """`singles` of the files go one at a time, spread evenly, and all of them go in lists."""
    alone = [[file] for file in files[:: max(1, len(files) // singles)]]
    lists = [files[start : start + _LIST] for start in range(0, len(files), _LIST)]
    with started(_contenders(weights)) as running:
        single = alternate(running, alone, alone[0])
        listed = alternate(running, lists, files[:2])
    baseline = _clip_seconds(single[_BASELINE])
    rows = []
    for name, record in single.items():
        pairs = zip(record.replies, single[_BASELINE].replies, strict=True)
        same_start = statistics.fmean(own[0][0] == stock[0][0] for own, stock in pairs)
        row = {"Engine": name}
        for mode, one in (("Alone", record), (f"Lists of {len(lists[0])}", listed[name])):
            seconds = _clip_seconds(one)
            row[f"{mode}: ms a clip"] = f"{1000 * seconds:.0f} ({baseline / seconds:.1f}x)"
        row["First token as float32's"] = f"{same_start:.0%}"
        rows.append(row | {"Peak MB": f"{listed[name].peak_megabytes:.0f}"})
    counts = f"{len(alone)} clips alone and {len(files)} in lists, {NEW_TOKENS} new tokens"
    print_table(f"{weights.name}: {counts}", rows)


def _compare_distributions(weights: Path, clips: Sequence[Clip]) -> None:
    text = " ".join(clip.text for clip in clips if not clip.text.isupper())[:_TEXT_CHARACTERS]
    ours = Contender("ours", "bench.asr_llm_accuracy:measure", {"weights": str(weights)})
    with started([ours]) as (running,):
        rows = [{"Engine": ours.name, "Mean KL": f"{running.ask(text)[0]:.4f}"}]
    print_table(f"From float32, on real text: {STEPS} steps after {PROMPT_TOKENS} tokens", rows)


def main(data: Path, arguments: list[str]) -> None:
    parts = ["mlp", "swiglu", "accuracy"]
    parser = argparse.ArgumentParser(prog="bench asr_llm")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--clips", type=int, default=32, help=f"sent in lists of {_LIST}")
    parser.add_argument("--alone", type=int, default=32, help="how many also go one at a time")
    options, _ = parser.parse_known_args(arguments)
    clips = read_clips(data, "en")
    count = min(options.clips, len(clips))
    files = _decoded([clips[number * len(clips) // count] for number in range(count)])
    for part in options.parts:
        if part == "accuracy":
            _compare_distributions(data / "asr_llm" / "mlp-whisper", clips)
        else:
            _time(data / "asr_llm" / f"{part}-whisper", files, options.alone)
