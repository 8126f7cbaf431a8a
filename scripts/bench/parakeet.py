"""Parakeet or wav2vec2: clips beside the peers, and the same clips joined into a recording."""

import argparse
import itertools
import random
import statistics
from collections.abc import Sequence
from pathlib import Path

from bench.harness import Contender, alternate, print_table, started, worth_timing
from bench.joined_audio import join_clips
from bench.speech import Clip, compare_words, error_rate, paired_gap, read_clips
from endpoint_handlers.bulk.references import plain_words

_ENGINES = ("ours", "float32", "bfloat16", "onnx-int8", "onnx-float32")
_LOST_SHARE = 0.5  # a sentence is lost if more of the words that it has alone are left out


def _contender(engine: str, weights: str) -> Contender:
    if engine == "ours":
        settings = {"folder": "whisper_vllm", "weights": weights, "parameters": {}}
        return Contender("Ours", "bench.speech_contenders:ours", settings)
    precision, module = engine.removeprefix("onnx-"), "bench.parakeet_contenders"
    if engine == precision:
        factory, given = f"{module}:transformers_pipeline", {"weights": weights, "dtype": precision}
        return Contender(f"transformers {precision}", factory, given, peer=True)
    graph = {"weights": weights, "quantization": "int8" if precision == "int8" else None}
    return Contender(f"onnx-asr {precision}", f"{module}:onnx_asr", graph, peer=True)


def _chosen(data: Path, language: str, count: int) -> list[Clip]:
    """A sample, in the manifest's order."""
    clips = read_clips(data, language)
    return sorted(random.Random(2).sample(clips, min(count, len(clips))), key=clips.index)


def _clips(data: Path, options: argparse.Namespace) -> None:
    rows = []
    with started(
        _contender(one, options.weights) for one in worth_timing(options.engines)
    ) as running:
        for language in options.languages:
            clips = _chosen(data, language, options.clips)
            files, references = [str(one.file) for one in clips], [one.text for one in clips]
            records = alternate(running, files, files[-1])
            texts = {name: [one["text"] for one in r.replies] for name, r in records.items()}
            rows += [
                {
                    "Language": language,
                    "Engine": name,
                    "Seconds a clip": round(statistics.fmean(record.seconds), 3),
                    "Times ours": round(sum(record.seconds) / sum(records["Ours"].seconds), 2),
                    "WER": round(error_rate(references, texts[name]), 2),
                    "Ours less its WER": paired_gap(references, texts["Ours"], texts[name]),
                    "Peak MB": round(record.peak_megabytes),
                }
                for name, record in records.items()
            ]
    print_table(f"{options.weights}, a clip at a time", rows)


def _lost_sentences(sentences: Sequence[str], text: str) -> list[str]:
    (changes,) = compare_words(" ".join(sentences), text).alignments
    gone = [one for one in changes if one.type == "delete"]
    left_out = {word for one in gone for word in range(one.ref_start_idx, one.ref_end_idx)}
    ends = itertools.accumulate((len(plain_words(one)) for one in sentences), initial=0)
    return [
        sentence
        for sentence, (first, end) in zip(sentences, itertools.pairwise(ends), strict=True)
        if len(left_out.intersection(range(first, end))) > _LOST_SHARE * (end - first)
    ]


def _joined(data: Path, options: argparse.Namespace) -> None:
    rows = []
    with started([_contender("ours", options.weights)]) as (ours,):
        for language in options.languages:
            clips = _chosen(data, language, options.clips)
            references, alone = (
                [one.text for one in clips],
                [ours.ask(str(one.file)) for one in clips],
            )
            file, spans = join_clips(f"parakeet-{language}", clips)
            reply, seconds = ours.ask(str(file))
            rows.append(
                {
                    "Language": language,
                    "Minutes": round(spans[-1][1] / 60, 1),
                    "Times real time": round(spans[-1][1] / seconds, 1),
                    "WER alone": round(error_rate(references, [r["text"] for r, _ in alone]), 2),
                    "WER joined": round(error_rate([" ".join(references)], [reply["text"]]), 2),
                    "Sentences lost": _lost_sentences([r["text"] for r, _ in alone], reply["text"]),
                }
            )
    print_table("Clips joined into one recording", rows)


def _memory(data: Path, options: argparse.Namespace) -> None:
    import psutil

    rows, clips = [], _chosen(data, "en", options.clips // 10)
    with started([_contender("ours", options.weights)]) as (ours,):
        (process,) = psutil.Process().children()
        for times in (1, 10):
            file, spans = join_clips("parakeet-memory", clips * times)
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forget the peak so far
            ours.ask(str(file))
            peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
            rows.append({"Minutes": round(spans[-1][1] / 60, 1), "Peak MB": int(peak) // 1024})
    print_table("Memory by a recording's length", rows)


_PARTS = {"clips": _clips, "joined": _joined, "memory": _memory}


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--engines", nargs="+", choices=_ENGINES, default=_ENGINES)
    parser.add_argument("--languages", nargs="+", default=["fr", "en"])
    parser.add_argument("--clips", type=int, default=200, help="of each language")
    options, _ = parser.parse_known_args(arguments)
    for part in options.parts:
        _PARTS[part](data, options)
