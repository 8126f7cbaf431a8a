"""Who said what: accuracy on meetings and assembled conversations, and what it costs.

Set SPEAKER_MODEL to measure another embedding model than the default.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from bench import speakers_conversations as talk
from bench.harness import CACHE, Contender, alternate, print_table, started
from bench.speakers_conversations import RATE, Conversation, Span
from shared.speakers.sources import EMBEDDING, SEGMENTATION, SpeakerModelError

_FACTORY = "bench.speakers_contenders:"
_OURS = Contender("Ours", _FACTORY + "ours")
_WHISPER = Contender("whisper-base", _FACTORY + "transcriber", {"weights": "openai/whisper-base"})
# sherpa-onnx's default step between windows, and ours. Each has the threshold that suits it best
# on these very meetings.
_SHERPA_SETTINGS = ((0.1, 0.6), (0.5, 0.6))
_PART_SECONDS = 360  # long recordings are made of parts, so that no process holds one whole


def _saved(name: str, samples: np.ndarray) -> str:
    file = CACHE / f"speakers-{name}"
    if file.suffix == ".npy":
        np.save(file, samples)
    else:
        soundfile.write(file, samples, RATE)
    return str(file)


def _readers(data: Path, options: argparse.Namespace) -> list[talk.Reader]:
    readers = talk.read_readers(data)
    return readers[: talk.TUNING_READERS] if options.tuning else readers[talk.TUNING_READERS :]


def _lasting(readers: list[talk.Reader], seconds: int, seed: int) -> Conversation:
    whole = talk.assemble(readers, seconds // 2, np.random.default_rng(seed))
    turns = [turn for turn in whole.turns if turn[1] <= seconds]
    return Conversation(np.resize(whole.samples, seconds * RATE), turns)


def meetings(data: Path, options: argparse.Namespace) -> None:
    truth: dict[str, list[Span]] = defaultdict(list)
    for line in (data / "meetings" / "turns.rttm").read_text(encoding="utf-8").splitlines():
        _, name, _, start, seconds, _, _, speaker, *_ = line.split()
        truth[name].append((float(start), float(start) + float(seconds), speaker))
    audio = [soundfile.read(data / "meetings" / f"{n}.flac", dtype="float32")[0] for n in truth]
    tasks = [[_saved(f"{name}.npy", one)] for name, one in zip(truth, audio, strict=True)]
    lengths = [len(one) / RATE for one in audio]
    models = {"segmentation": str(SEGMENTATION.locate()), "embedding": str(EMBEDDING.locate())}
    peers = [
        Contender(
            f"sherpa-onnx, a window every {10 * shift:g} s, threshold {threshold}",
            _FACTORY + "sherpa_onnx",
            models | {"threshold": threshold, "window_shift_ratio": shift},
            peer=True,
        )
        for shift, threshold in options.sherpa or _SHERPA_SETTINGS
    ]
    with started([_OURS, *peers]) as running:
        records = alternate(running, tasks, [_saved("warm.npy", audio[0][: 11 * RATE])])
    rows = []
    with started([Contender("scorer", _FACTORY + "error_rates", peer=True)]) as [scorer]:
        for name, record in records.items():
            rates, _ = scorer.ask(list(zip(truth.values(), record.replies, lengths, strict=True)))
            rows.append(
                {
                    "Diarizer": name,
                    "DER": f"{rates[0]:.1f}",
                    "DER, overlap skipped": f"{rates[1]:.1f}",
                    "Seconds a minute": f"{60 * sum(record.seconds) / sum(lengths):.2f}",
                }
            )
    print_table(f"{len(tasks)} meeting excerpts, with 0.25 s forgiven around each boundary", rows)


def conversations(data: Path, options: argparse.Namespace) -> None:
    readers = _readers(data, options)
    parameters = {"language": "en", "speakers": True, "response_format": "verbose_json"}
    request: dict[str, Any] = parameters | {"timestamp_granularities": ["word"]}
    totals: dict[int | str, np.ndarray] = defaultdict(lambda: np.zeros(4, int))
    with started([_WHISPER]) as [whisper]:
        for one in talk.conversations(readers, options.each, seed=0):
            reply, _ = whisper.ask(
                {"file": _saved("talk.flac", one.samples), "parameters": request}
            )
            found = [word["speaker"] for word in reply["words"]]
            wrong = talk.mislabelled(talk.true_speakers(reply["words"], one.turns, readers), found)
            totals[one.speakers] += [1, len(set(found)) == one.speakers, len(found), wrong]
    totals["All"] = np.sum(list(totals.values()), axis=0)
    rows = [
        {
            "Speakers": speakers,
            "Count right": f"{right} of {count}",
            "Words": words,
            "To the wrong speaker": f"{wrong / words:.1%}",
        }
        for speakers, (count, right, words, wrong) in totals.items()
    ]
    print_table("Assembled conversations, with whisper-base", rows)


def monologues(data: Path, options: argparse.Namespace) -> None:
    rows = []
    with started([_OURS]) as [ours]:
        for seed, reader in enumerate(_readers(data, options)):
            turns, _ = ours.ask([_saved("alone.npy", talk.monologue(reader, 600, seed).samples)])
            rows.append({"Reader": reader.name, "Speakers found": len({one[2] for one in turns})})
    print_table("One reader for ten minutes, with varied gain and noise", rows)


def overhead(data: Path, options: argparse.Namespace) -> None:
    samples = _lasting(_readers(data, options), _PART_SECONDS, seed=0).samples
    file, short = _saved("long.flac", samples), _saved("short.flac", samples[: 10 * RATE])
    plain = {"language": "en", "response_format": "verbose_json"}
    requests = {"Without speakers": plain, "With speakers": plain | {"speakers": True}}
    seconds, texts = dict.fromkeys(requests, 0.0), set()
    with started([_WHISPER]) as [whisper]:
        whisper.ask({"file": short, "parameters": requests["With speakers"]})
        for name in (*requests, *reversed(requests)):
            reply, taken = whisper.ask({"file": file, "parameters": requests[name]})
            seconds[name] += taken / 2
            texts.add(reply["text"])
    rows = [
        {"Request": name, "Seconds": f"{one:.1f}", "Ratio": f"{one / min(seconds.values()):.2f}"}
        for name, one in seconds.items()
    ]
    title = f"A conversation of {_PART_SECONDS // 60} minutes, with whisper-base"
    print_table(f"{title}. The words {'are equal' if len(texts) == 1 else 'DIFFER'}", rows)


def hours(data: Path, options: argparse.Namespace) -> None:
    readers, files, truth = _readers(data, options), [], []
    for seed in range(options.minutes * 60 // _PART_SECONDS):
        part = _lasting(readers, _PART_SECONDS, seed)
        files.append(_saved(f"part{seed}.npy", part.samples))
        offset = seed * _PART_SECONDS
        truth.append([(offset + start, offset + end, name) for start, end, name in part.turns])
    rows = []
    with started([_OURS]) as [ours]:
        loaded = ours.record.peak_megabytes
        for count in (4, len(files)):
            turns, seconds = ours.ask(files[:count])
            true = list(itertools.chain.from_iterable(truth[:count]))
            found = [talk.speaker_at(turns, start, end) for start, end, _ in true]
            wrong = talk.mislabelled([name for _, _, name in true], found)
            minutes = count * _PART_SECONDS // 60
            rows.append(
                {
                    "Minutes": minutes,
                    "Seconds a minute": f"{seconds / minutes:.2f}",
                    "Added MB": round(ours.record.peak_megabytes - loaded),
                    "Speakers found": f"{len({one[2] for one in turns})} of {len(readers)}",
                    "Turns mislabelled": f"{wrong} of {len(true)}",
                }
            )
    for file in files:
        Path(file).unlink()
    print_table("Long conversations, without transcription", rows)


def main(data: Path, arguments: list[str]) -> None:
    parts = {part.__name__: part for part in (meetings, conversations, monologues, overhead, hours)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tuning", action="store_true", help="use the readers kept for tuning")
    parser.add_argument("--each", type=int, default=5, help="conversations for each count")
    parser.add_argument("--minutes", type=int, default=240, help="of the longest recording")
    parser.add_argument(
        "--sherpa", nargs=2, type=float, action="append", metavar=("SHIFT_RATIO", "THRESHOLD")
    )
    options, _ = parser.parse_known_args(arguments)
    try:
        SEGMENTATION.locate(), EMBEDDING.locate()
    except SpeakerModelError as error:
        return print(f"\nThe speakers benchmark did not run. {error}")
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        parts[name](data, options)
