"""Judge a long recording's transcript by the clips that it was made of."""

import bisect
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench import speech
from bench.speech import Clip
from endpoint_handlers.bulk.references import plain_words

Span = tuple[float, float]
Entry = dict[str, Any]  # a word or a segment of verbose_json

CUE_SLACK_SECONDS = 0.3

_LEVEL_SECONDS, _LOUD_DECIBELS, _SUSTAINED_STEPS = 0.03, 20, 10


def by_clip(entries: Sequence[Entry], spans: Sequence[Span]) -> list[list[Entry]]:
    """Each entry goes to the clip whose speech is nearest to its middle."""
    borders = [(end + start) / 2 for (_, end), (start, _) in itertools.pairwise(spans)]
    groups: list[list[Entry]] = [[] for _ in spans]
    for entry in entries:
        groups[bisect.bisect(borders, (entry["start"] + entry["end"]) / 2)].append(entry)
    return groups


def text_of(words: Sequence[Entry]) -> str:
    return " ".join(word["word"] for word in words)


def missing_and_doubled(
    words: Sequence[Entry], spans: Sequence[Span], alone: Sequence[str]
) -> tuple[list[int], list[int]]:
    """The clips with under half the words that they give alone, and those with nearly twice."""
    counts = [
        (len(plain_words(text_of(own))), len(plain_words(text)))
        for own, text in zip(by_clip(words, spans), alone, strict=True)
    ]
    missing = [number for number, (found, due) in enumerate(counts) if found < due / 2]
    doubled = [n for n, (found, due) in enumerate(counts) if found >= max(1.75 * due, due + 3)]
    return missing, doubled


def sustained_onsets(file: Path, spans: Sequence[Span]) -> list[Span]:
    """Each span from where it first stays loud, since a trim keeps clicks and a noisy room."""
    import soundfile

    samples, rate = soundfile.read(file)
    step, later = round(_LEVEL_SECONDS * rate), []
    for start, end in spans:
        own = samples[round(start * rate) : round(end * rate)]
        power = np.square(own[: len(own) // step * step]).reshape(-1, step).mean(1)
        loud = power >= power.max() * 10 ** (-_LOUD_DECIBELS / 10)
        # Most of the next 0.3 s is loud too, which leaves room for a stop consonant.
        ahead = np.convolve(loud, np.ones(_SUSTAINED_STEPS))[_SUSTAINED_STEPS - 1 :]
        first = int((loud & (ahead > _SUSTAINED_STEPS / 2)).argmax())
        later.append((start + first * _LEVEL_SECONDS, end))
    return later


def first_cue_errors(cues: Sequence[Entry], spans: Sequence[Span]) -> list[float]:
    """A clip's first cue is the first that is on screen once its speech is under way."""
    ends = list(itertools.accumulate((cue["end"] for cue in cues), max))
    starts = [*(cue["start"] for cue in cues), float("inf")]
    return [starts[bisect.bisect(ends, start + CUE_SLACK_SECONDS)] - start for start, _ in spans]


def clip_languages(segments: Sequence[Entry], spans: Sequence[Span]) -> list[str | None]:
    """The language of the segment that covers most of each clip."""

    def language(start: float, end: float) -> str | None:
        shares = [(min(end, one["end"]) - max(start, one["start"]), one) for one in segments]
        share, best = max(shares, key=lambda pair: pair[0])
        return best["language"] if share > 0 else None

    return [language(*span) for span in spans]


def names(clip: Clip) -> list[str]:
    """Its capitalised words that open no sentence."""
    sentences = (re.findall(r"[\w-]+", part) for part in re.split(r"[.!?:«]", clip.text))
    return [word for words in sentences for word in words[1:] if word[0].isupper()]


def name_errors(clips: Sequence[Clip], texts: Sequence[str]) -> tuple[int, int, float]:
    """How many of the names are misspelt, of how many, and the other words' error rate."""
    misspelt = total = other_errors = other_words = 0
    for clip, text in zip(clips, texts, strict=True):
        own = [f" {' '.join(plain_words(name))} " for name in names(clip)]
        total += len(own)
        misspelt += sum(name not in f" {' '.join(plain_words(text))} " for name in own)
        named = [f" {word} " in " ".join(own) for word in plain_words(clip.text)]
        other_words += named.count(False)
        for run in speech.compare_words(clip.text, text).alignments[0]:
            if run.type == "insert":
                other_errors += run.hyp_end_idx - run.hyp_start_idx
            elif run.type != "equal":
                other_errors += named[run.ref_start_idx : run.ref_end_idx].count(False)
    return misspelt, total, 100 * other_errors / other_words


def cues_on_time(cues: Sequence[Entry], spans: Sequence[Span]) -> int:
    return sum(abs(error) <= CUE_SLACK_SECONDS for error in first_cue_errors(cues, spans))
