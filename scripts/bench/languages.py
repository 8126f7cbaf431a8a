"""With no `language` given: what following the language costs, and how often it is right."""

import argparse
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bench import speech
from bench.harness import ROOT, Contender, Running, alternate, load_handler, print_table, started
from bench.joined_audio import join_clips
from bench.recordings_scores import clip_languages
from bench.speech import Clip

Rows = Iterator[dict[str, Any]]

_STRETCH_SECONDS, _STRETCHES = 5, 40


def transcriber(folder: str, weights: str) -> Callable[[str], Any]:
    """A default reply does not show each segment's language, so this asks the pipeline."""
    handler = load_handler(folder, weights)
    from shared.options import Parameters

    options = handler.read_parameters(Parameters({}))
    options = options[0] if isinstance(options, tuple) else options

    def transcribe(file: str) -> Any:
        (result,) = handler.pipeline.start(Path(file).read_bytes(), options).result()
        segments = [
            {"start": s.start, "end": s.end, "language": s.language} for s in result.segments
        ]
        return {"text": result.text, "segments": segments}

    return transcribe


def _one_language(running: Sequence[Running], language: str, clips: list[Clip]) -> Rows:
    joined, spans = join_clips(f"all-{language}", clips)
    texts, files = [clip.text for clip in clips], [str(clip.file) for clip in clips]
    for kind, tasks in (("alone", files), ("joined", [str(joined)] * 3)):
        records = alternate(running, tasks, files[0])
        for name, record in records.items():
            replies, other = record.replies, [*records.values()][-1].replies
            row = {"Clips": f"{len(clips)} {language}, {kind}", "Code": name}
            if kind == "alone":
                said, compared = ([one["text"] for one in some] for some in (replies, other))
                codes = [{one["language"] for one in reply["segments"]} for reply in replies]
                wrong, seconds = sum(bool(own - {language}) for own in codes), sum(record.seconds)
                row["WER"] = f"{speech.error_rate(texts, said):.1f}"
                row["Gap to the last"] = speech.paired_gap(texts, said, compared)
            else:
                found = clip_languages(replies[0]["segments"], spans)
                wrong, seconds = sum(c not in (language, None) for c in found), min(record.seconds)
                row["WER"] = f"{speech.error_rate([' '.join(texts)], [replies[0]['text']]):.1f}"
            yield row | {"In another language": wrong, "Seconds": f"{seconds:.1f}"}


def _stretches(
    running: Sequence[Running], main: str, other: str, clips: dict[str, list[Clip]]
) -> Rows:
    """Two clips in one language, one in the other, and one more in the first."""
    draw, files = random.Random(f"{main}{other}"), []
    long = [clip for clip in clips[other] if clip.seconds >= _STRETCH_SECONDS]
    for number, clip in enumerate(draw.sample(long, min(_STRETCHES, len(long)))):
        first, second, last = draw.sample(clips[main], 3)
        files.append(join_clips(f"stretch-{number}", [first, second, clip, last]))
    for name, record in alternate(running, [str(file) for file, _ in files], None).items():
        pairs = zip(record.replies, files, strict=True)
        found = [clip_languages(reply["segments"], spans) for reply, (_, spans) in pairs]
        around = [code for codes in found for code in (*codes[:2], codes[3])]
        wrong = sum(code not in (main, None) for code in around)
        yield {
            "Files": f"{len(files)} of {other} within {main}",
            "Code": name,
            "Stretches in their own language": sum(codes[2] == other for codes in found),
            "Clips around them in another": f"{wrong} of {len(around)}",
        }


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="openai/whisper-base")
    parser.add_argument("--against", type=Path, help="another checkout, to time beside this one")
    options = parser.parse_args(arguments)
    clips = {language: speech.read_clips(data, language) for language in ("fr", "en")}
    roots = {"this": ROOT} | ({"other": options.against.resolve()} if options.against else {})
    for folder, spoken in (("whisper_vllm", ("fr", "en")), ("whisper_fr", ("fr",))):
        contenders = [
            Contender(
                name,
                "bench.languages:transcriber",
                {"folder": str(root / folder), "weights": options.weights},
                {"MAX_FILE_MB": "200"},
            )
            for name, root in roots.items()
        ]
        with started(contenders) as running:
            rows = [row for code in spoken for row in _one_language(running, code, clips[code])]
            print_table(f"One language, {folder}, {options.weights}", rows)
            pairs = [(code, *clips.keys() - {code}) for code in spoken]
            rows = [row for one, other in pairs for row in _stretches(running, one, other, clips)]
            print_table(f"Stretches of {_STRETCH_SECONDS} s or more, {folder}", rows)
