"""Live transcription: its latency, how many streams a machine holds, and its accuracy."""

import argparse
import functools
import itertools
import random
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import CACHE, THREADS, Contender, Running, native_bfloat16, print_table, started
from bench.joined_audio import join_clips
from bench.live_streams import PAUSE_SECONDS, Heard, Stream, speak_together
from bench.servers import listening, our_server, send_all, transcription_request
from bench.speech import Clip, error_rate, faster_whisper_weights, paired_gap, read_clips

_LADDER = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
_LONG_TURN_SECONDS = 4.0
_MOST_LEAD_SECONDS = 5.0  # so that the streams do not all begin together

Speak = Callable[[Sequence[Stream]], list[Heard]]


def _streams(clips: Sequence[Clip], seconds: float) -> Iterator[Stream]:
    draw = random.Random(0)
    supply = itertools.cycle(draw.sample(list(clips), len(clips)))
    while True:
        chosen, lead = [next(supply)], draw.uniform(0, _MOST_LEAD_SECONDS)
        while lead + sum(clip.seconds + PAUSE_SECONDS for clip in chosen) < seconds:
            chosen.append(next(supply))
        yield Stream(chosen, lead)


def _address(port: int, language: str, query: str) -> str:
    return f"ws://127.0.0.1:{port}/v1/realtime?language={language}&{query}"


def _through_peer(peer: Running, streams: Sequence[Stream]) -> list[Heard]:
    turns = []
    for number, turn in enumerate(turn for stream in streams for turn in stream.turns):
        np.save(file := CACHE / f"live-turn-{number}.npy", turn.samples)
        turns.append((str(file), turn.ready))
    answers = iter(peer.ask(turns)[0])
    own = [list(itertools.islice(answers, len(stream.turns))) for stream in streams]
    return [Heard([text for text, _ in one], [time for _, time in one]) for one in own]


def _measure(name: str, speak: Speak, streams: Sequence[Stream]) -> dict[str, Any]:
    finals, firsts, results = [], [], speak(streams)
    for stream, heard in zip(streams, results, strict=True):
        for number, turn in enumerate(stream.turns):
            if turn.speech_end is not None:
                finals.append(heard.final_times[number] - turn.speech_end)
            if turn.ready - turn.speech_start >= _LONG_TURN_SECONDS:
                first = heard.first_word_times.get(number, heard.final_times[number])
                firsts.append(first - turn.speech_start)
    texts = [" ".join(heard.texts) for heard in results]
    return {
        "Engine": name,
        "Streams": len(streams),
        "Turns": len(finals),
        "Final, median s": round(float(np.median(finals)), 2),
        "Final, p95 s": round(float(np.percentile(finals, 95)), 2),
        "Long turns": len(firsts),
        "First words, median s": round(float(np.median(firsts)), 2),
        "First words, p95 s": round(float(np.percentile(firsts, 95)), 2),
        "WER": round(error_rate([stream.reference for stream in streams], texts), 1),
    }


def _latency(port: int, data: Path, options: argparse.Namespace) -> None:
    speak = functools.partial(speak_together, _address(port, "en", options.query))
    clips = read_clips(data, "en")
    rows = [_measure("Ours", speak, [next(_streams(clips, 3 * options.seconds))])]
    stream, file = next(_streams(clips, options.seconds)), join_clips("live-file", clips)[0]
    with socket.create_connection(("127.0.0.1", port)) as upload:  # closing it drops its work
        upload.sendall(transcription_request(file.read_bytes(), language="en"))
        rows.append(_measure("Ours, beside a long file", speak, [stream]))
    print_table("One live stream", rows)


def _capacity(port: int, data: Path, options: argparse.Namespace) -> None:
    """Each engine takes more streams until it is too late, and they take turns at each number."""
    limit = 1.5 if native_bfloat16() else 2.5
    peers = [
        Contender(
            f"faster-whisper int8, {workers} at a time",
            "bench.live_peer:turn_loop",
            {"weights": faster_whisper_weights(options.weights), "workers": workers},
            peer=True,
        )
        for workers in sorted({1, THREADS})
        if "whisper" in options.weights
    ]
    supply, clips = _streams(read_clips(data, "en"), options.seconds), read_clips(data, "en")
    streams: list[Stream] = []
    with started(peers) as running:
        engines: dict[str, Speak] = {
            "Ours": functools.partial(speak_together, _address(port, "en", options.query))
        }
        for peer in running:
            engines[peer.contender.name] = functools.partial(_through_peer, peer)
            np.save(file := CACHE / "live-warm-up.npy", Stream(clips[-1:]).turns[0].samples)
            peer.ask([(str(file), 0)] * THREADS)
        held: dict[str, int | str] = dict.fromkeys(engines, f"Under {options.streams[0]}")
        rows = []
        for count in options.streams:
            streams += itertools.islice(supply, count - len(streams)) if engines else ()
            for name, speak in list(engines.items()):
                rows.append(_measure(name, speak, streams))
                print(rows[-1], flush=True)
                if rows[-1]["Final, p95 s"] <= limit:
                    held[name] = count
                else:
                    del engines[name]
    print_table(f"Live streams of {options.seconds} s", rows)
    summary = [{"Engine": name, "Streams": count} for name, count in held.items()]
    print_table(f"The most streams with 95% of final texts within {limit} s", summary)


def _accuracy(port: int, data: Path, options: argparse.Namespace) -> None:
    """Each clip is a session with server turns. Its text does not depend on the pace."""
    rows = []
    for language in ("en", "fr"):
        clips = read_clips(data, language)
        clips = random.Random(1).sample(clips, min(options.clips, len(clips)))
        address, references = _address(port, language, options.query), [c.text for c in clips]
        heard = (speak_together(address, [Stream([clip])], paced=False)[0] for clip in clips)
        live = [" ".join(one.texts) for one in heard]
        requests = [transcription_request(c.file.read_bytes(), language=language) for c in clips]
        files = [reply["text"] for reply, _ in send_all(port, requests, 4)]
        rows.append(
            {
                "Language": language,
                "Clips": len(clips),
                "Live WER": round(error_rate(references, live), 1),
                "File WER": round(error_rate(references, files), 1),
                "Gap": paired_gap(references, live, files),
            }
        )
    print_table("Live text beside the file route's", rows)


_PARTS = {"latency": _latency, "capacity": _capacity, "accuracy": _accuracy}


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="openai/whisper-base")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--seconds", type=int, default=90, help="the length of each stream")
    parser.add_argument("--streams", nargs="+", type=int, default=_LADDER, help="in rising order")
    parser.add_argument("--clips", type=int, default=100, help="of each language, for accuracy")
    parser.add_argument("--query", default="", help="our parameters, such as fast=false")
    options, _ = parser.parse_known_args(arguments)
    with listening(our_server("whisper_vllm", options.weights), {"ENGINE": "torch"}) as port:
        warm_up = Stream(read_clips(data, "en")[-1:])
        speak_together(_address(port, "en", options.query), [warm_up], paced=False)
        for part in options.parts:
            _PARTS[part](port, data, options)
