"""Accuracy on recordings as people make them: pauses, two languages, two channels and names."""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench import recordings_scores as scores
from bench import servers, speech
from bench.harness import CACHE, Contender, print_table, started
from bench.joined_audio import join_clips
from bench.recordings_scores import Entry, Span
from bench.speech import Clip

# From files and form fields to each file's verbose_json reply.
Transcribe = Callable[..., list[dict[str, Any]]]
Rows = Iterator[dict[str, Any]]

_WORDS = {"timestamp_granularities": "word"}
_LONGEST_PAUSE, _LONG_CLIP_SECONDS, _KEYWORDS_AT_A_TIME = 8, 3, 20


def paused(name: str, clips: Sequence[Clip], longest: float) -> tuple[Path, list[Span]]:
    """One file of the clips, trimmed, with seeded pauses. The spans are those of the speech."""
    draw = random.Random(name)
    pauses = [draw.uniform(0, longest) for _ in clips]
    file, spans = join_clips(name, clips, trim=True, pause=pauses)
    return file, [(start, end - pause) for (start, end), pause in zip(spans, pauses, strict=True)]


def cues_of(reply: dict[str, Any]) -> list[Entry]:
    """Ours, as /render lays them out. The peer's are its segments."""
    from shared.speech.cues import build_cues
    from shared.speech.edited import read_segments

    if "task" not in reply:
        return list(reply["segments"])
    cues = build_cues(read_segments(reply))
    return [{"start": cue.start / 1000, "end": cue.end / 1000} for cue in cues]


def _pauses(transcribe: Transcribe, clips: dict[str, list[Clip]]) -> Rows:
    for language, own in clips.items():
        alone = transcribe([clip.file for clip in own], language=language)
        file, spans = paused(f"paused-{language}", own, _LONGEST_PAUSE)
        (reply,) = transcribe([file], language=language, **_WORDS)
        texts = [one["text"] for one in alone]
        missing, doubled = scores.missing_and_doubled(reply["words"], spans, texts)
        cues, onsets = cues_of(reply), scores.sustained_onsets(file, spans)
        reference = " ".join(clip.text for clip in own)
        yield {
            "Clips": f"{len(own)} {language}",
            "Missing": len(missing),
            "Doubled": len(doubled),
            "First cue within 0.3 s of speech": scores.cues_on_time(cues, onsets),
            "Of the 30 dB trim": scores.cues_on_time(cues, spans),
            "WER": f"{speech.error_rate([reference], [reply['text']]):.1f}",
        }


def _languages(transcribe: Transcribe, clips: dict[str, list[Clip]]) -> Rows:
    mixed = list(itertools.chain(*zip(*clips.values(), strict=False)))
    file, spans = join_clips("alternating", mixed)
    (reply,) = transcribe([file], multilingual="true")
    found = zip(mixed, scores.clip_languages(reply["segments"], spans), itertools.cycle(clips))
    right = [heard == said for clip, heard, said in found if clip.seconds >= _LONG_CLIP_SECONDS]
    yield {"Clips of 3 s or more": len(right), "In their own language": sum(right)}


def _channels(transcribe: Transcribe, clips: dict[str, list[Clip]]) -> Rows:
    import soundfile

    files = [join_clips(f"side-{name}", own)[0] for name, own in clips.items()]
    sides = [soundfile.read(file)[0] for file in files]
    longest, call = max(map(len, sides)), CACHE / "call.flac"
    soundfile.write(call, np.stack([np.pad(s, (0, longest - len(s))) for s in sides], 1), 16_000)
    (both,) = transcribe([call], channels="separate")
    for speaker, own, alone in zip("AB", clips.values(), transcribe(files), strict=True):
        reference = [" ".join(clip.text for clip in own)]
        text = "".join(one["text"] for one in both["segments"] if one["speaker"] == speaker)
        yield {
            "Side": speaker,
            "WER alone": f"{speech.error_rate(reference, [alone['text']]):.1f}",
            "WER in the call": f"{speech.error_rate(reference, [text]):.1f}",
        }


def keyword_groups(clips: Sequence[Clip]) -> Iterator[tuple[list[Clip], list[str]]]:
    """Runs of clips, each with its names. A short run's list is filled up with the first names."""
    everything = list(dict.fromkeys(name for clip in clips for name in scores.names(clip)))
    run, names = list[Clip](), list[str]()
    for clip in clips:
        if len({*names, *scores.names(clip)}) > _KEYWORDS_AT_A_TIME:
            yield run, list(dict.fromkeys(names + everything))[:_KEYWORDS_AT_A_TIME]
            run, names = [], []
        run, names = [*run, clip], names + scores.names(clip)
    yield run, list(dict.fromkeys(names + everything))[:_KEYWORDS_AT_A_TIME]


def _keywords(transcribe: Transcribe, clips: dict[str, list[Clip]]) -> Rows:
    for given in (False, True):
        texts = []
        for run, names in keyword_groups(clips["fr"]):
            fields = {"hotwords": ", ".join(names)} if given else {}
            replies = transcribe([clip.file for clip in run], language="fr", **fields)
            texts += [reply["text"] for reply in replies]
        misspelt, total, others = scores.name_errors(clips["fr"], texts)
        yield {
            "Keywords": "20 at a time" if given else "none",
            "Names misspelt": f"{misspelt} of {total}",
            "Other words' WER": f"{others:.1f}",
        }


PARTS = {"pauses": _pauses, "languages": _languages, "channels": _channels, "keywords": _keywords}


def _ours(port: int) -> Transcribe:
    def transcribe(files: Sequence[Path], **fields: str) -> list[dict[str, Any]]:
        fields["response_format"] = "verbose_json"
        requests = [servers.transcription_request(one.read_bytes(), **fields) for one in files]
        return [reply for reply, _ in servers.send_all(port, requests, 8)]

    return transcribe


def _peer(weights: str, clips: dict[str, list[Clip]]) -> None:
    factory = "bench.speech_contenders:faster_whisper_verbose"
    settings = {"weights": speech.faster_whisper_weights(weights)}
    with started([Contender("peer", factory, settings, peer=True)]) as (peer,):

        def transcribe(files: Sequence[Path], language: str, **fields: str) -> list[Any]:
            return [peer.ask([str(file), language, bool(fields)])[0] for file in files]

        print_table(f"pauses, faster-whisper, {weights}", list(_pauses(transcribe, clips)))


def read_common_voice(data: Path, count: int) -> dict[str, list[Clip]]:
    return {
        language: [c for c in speech.read_clips(data, language) if c.file.suffix == ".mp3"][:count]
        for language in ("fr", "en")
    }


def main(data: Path, arguments: list[str]) -> None:
    engines = ["torch", "whisper_fr", "vllm", "faster-whisper"]
    parser = argparse.ArgumentParser(prog="bench recordings")
    parser.add_argument("--weights", default="openai/whisper-base")
    parser.add_argument("--clips", type=int, default=100, help="of each language")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    options = parser.parse_args(arguments)
    clips, weights = read_common_voice(data, options.clips), options.weights
    commands = {
        "torch": (servers.our_server("whisper_vllm", weights), {"ENGINE": "torch"}),
        "whisper_fr": (servers.our_server("whisper_fr", weights), {"MAX_FILE_MB": "200"}),
        "vllm": (
            servers.our_server("whisper_vllm", weights, servers.VLLM_PYTHON),
            servers.VLLM_ON_A_CPU | {"ENGINE": "vllm"},
        ),
    }
    for engine in options.engines:
        if engine not in commands:
            _peer(weights, clips)
        elif engine != "vllm" or servers.VLLM_PYTHON.exists():
            with servers.listening(*commands[engine]) as port:
                for part in options.only:
                    print_table(
                        f"{part}, {engine}, {weights}", list(PARTS[part](_ours(port), clips))
                    )
