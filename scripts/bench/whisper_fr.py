"""whisper_fr beside faster-whisper and the original handler's settings."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench import speech
from bench.harness import OPENVINO_PYTHON, Contender, Record, alternate, print_table, started
from bench.joined_audio import join_clips
from bench.speech import Clip

_FACTORIES = "bench.speech_contenders"
_OURS, _FAST, _PEER = "whisper_fr", "whisper_fr, fast", "faster-whisper int8"
_ORIGINAL = "transformers float32"
_OTHER_PEERS = {"whisper_cpp": "whisper.cpp Q8_0", "openvino": "OpenVINO int8"}
_SLACK_SECONDS = 0.2
_SHORT_CLIP_SECONDS, _REPEATED_CLIPS = 5, 40


def _ours(name: str, weights: str, dtype: str, **parameters: Any) -> Contender:
    settings = {"folder": "whisper_fr", "weights": weights, "parameters": parameters}
    return Contender(name, f"{_FACTORIES}:ours", settings, {"DTYPE": dtype, "RAISE_ERRORS": "1"})


def _peer(weights: str, name: str = _PEER, **options: Any) -> Contender:
    # Without timestamps it writes fewer tokens, and does the same work as we do.
    options = {"language": "fr", "beam_size": 6, "without_timestamps": True} | options
    settings = {"weights": speech.faster_whisper_weights(weights), **options}
    return Contender(name, f"{_FACTORIES}:faster_whisper", settings, peer=True)


def _row(name: str, records: dict[str, Record], references: Sequence[str]) -> dict[str, Any]:
    record = records[name]
    texts = [reply["text"] for reply in record.replies]
    return {
        "Engine": name,
        "Seconds each": f"{sum(record.seconds) / len(texts):.3f}",
        "Times faster-whisper": f"{sum(records[_PEER].seconds) / sum(record.seconds):.2f}",
        "WER": f"{speech.error_rate(references, texts):.1f}",
        "Start-up, s": f"{record.startup_seconds:.1f}",
        "Peak MB": f"{record.peak_megabytes:.0f}",
    }


def _separate_clips(clips: list[Clip], options: argparse.Namespace) -> None:
    weights = options.weights
    contenders = [
        _ours(_OURS, weights, options.dtype),
        _ours(_FAST, weights, options.dtype, fast=True),
        _peer(weights),
    ]
    for name in options.other_peers:
        factory = f"bench.speech_other_peers:{name}"
        settings = {"weights": weights, "language": "fr", "beams": 6}
        python = OPENVINO_PYTHON if name == "openvino" else None
        contenders.append(
            Contender(_OTHER_PEERS[name], factory, settings, peer=True, python=python)
        )
    if not options.skip_original:
        factory = f"{_FACTORIES}:original_french"
        contenders.append(Contender(_ORIGINAL, factory, {"weights": weights}, peer=True))
    files, references = [str(clip.file) for clip in clips], [clip.text for clip in clips]
    with started(contenders) as running:
        records = alternate(running, files, files[0])
    texts = {name: [reply["text"] for reply in record.replies] for name, record in records.items()}
    rows = [_row(name, records, references) for name in records]
    for row in rows[1:]:
        gap = speech.paired_gap(references, texts[row["Engine"]], texts[_OURS])
        row["WER less whisper_fr's (95%)"] = gap
    print_table(f"{weights}, DTYPE={options.dtype}, {len(clips)} clips one at a time", rows)


def _words_inside(
    words: list[dict[str, Any]], clips: list[Clip], spans: list[tuple[float, float]]
) -> str:
    """Of the words that are right, those timed within the clip that they were said in."""
    said = [(word, span) for clip, span in zip(clips, spans, strict=True)
            for word in speech.plain_words(clip.text)]  # fmt: skip
    heard = [
        (part, word["timestamp"]) for word in words for part in speech.plain_words(word["text"])
    ]
    lines = (" ".join(word for word, _ in side) for side in (said, heard))
    pairs = [
        (said[run.ref_start_idx + n][1], heard[run.hyp_start_idx + n][1])
        for run in speech.compare_words(*lines).alignments[0]
        if run.type == "equal"
        for n in range(run.ref_end_idx - run.ref_start_idx)
    ]
    inside = sum(
        first - _SLACK_SECONDS <= start and end <= last + _SLACK_SECONDS
        for (first, last), (start, end) in pairs
    )
    return f"{inside} of {len(pairs)} right words lie within {_SLACK_SECONDS} s of their clip"


def _joined_clips(clips: list[Clip], data: Path, options: argparse.Namespace) -> None:
    whole, spans = join_clips("joined", clips)
    files = {"joined": whole, "trimmed": join_clips("trimmed", clips, trim=True)[0]}
    for music in sorted(data.glob("music/*"))[:1]:
        files["trimmed, over music"] = join_clips("music", clips, trim=True, music=music)[0]
    said = dict.fromkeys(files, clips)
    # As in announcements: short sentences, each said once, twice or three times running.
    short = [clip for clip in clips if clip.seconds < _SHORT_CLIP_SECONDS][:_REPEATED_CLIPS]
    said["repeats"] = [clip for n, clip in enumerate(short) for _ in range(1 + n % 3)]
    files["repeats"] = join_clips("repeats", said["repeats"], trim=True, pause=0.5)[0]
    contenders = [
        _ours(_OURS, options.weights, options.dtype),
        _peer(options.weights, batch_size=8),
        # It skips fewer sentences this way.
        _peer(options.weights, f"{_PEER}, timestamps", batch_size=8, without_timestamps=False),
    ]
    rows = []
    with started(contenders) as running:
        for name, file in files.items():
            records = alternate(running, [str(file)], str(clips[0].file))
            references = [" ".join(clip.text for clip in said[name])]
            rows += [{"Audio": name} | _row(engine, records, references) for engine in records]
    print_table(f"{options.weights}, DTYPE={options.dtype}, {len(clips)} clips in one file", rows)
    with started([_ours(_OURS, options.weights, options.dtype, return_timestamps="word")]) as (
        one,
    ):
        reply, seconds = one.ask(str(whole))
    print(f"\nWith word times, {seconds:.1f} s: {_words_inside(reply['chunks'], clips, spans)}")


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench whisper_fr")
    parser.add_argument("--weights", default="openai/whisper-base")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--clips", type=int, default=100)
    parser.add_argument("--only", choices=["separate", "joined"])
    parser.add_argument("--other-peers", nargs="*", choices=_OTHER_PEERS, default=[*_OTHER_PEERS])
    parser.add_argument("--skip-original", action="store_true", help="it takes the longest")
    options = parser.parse_args(arguments)
    clips = speech.read_clips(data, "fr")[: options.clips]
    if options.only != "joined":
        _separate_clips(clips, options)
    if options.only != "separate":
        _joined_clips(clips, data, options)
