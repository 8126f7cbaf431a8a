"""Conversations assembled from LibriSpeech's readers, in which who speaks when is known."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import soundfile
from scipy.optimize import linear_sum_assignment
from scipy.stats.contingency import crosstab

from bench.harness import read_table
from endpoint_handlers.bulk.references import plain_words

RATE = 16_000
TUNING_READERS = 4  # the first by name. Thresholds are chosen on them, and reported on the rest

Span = tuple[float, float, str]  # start, end and speaker

_SHORTEST_TURN, _LONGEST_TURN, _LONGEST_PAUSE = 1.0, 12.0, 0.7
_FRAME = RATE // 10
_SILENCE_DECIBELS = 25


@dataclass(frozen=True)
class Reader:
    name: str
    clips: list[np.ndarray] = field(default_factory=list)
    phrases: set[tuple[str, ...]] = field(default_factory=set)  # every three words running


@dataclass(frozen=True)
class Conversation:
    samples: np.ndarray
    turns: list[Span]

    @property
    def speakers(self) -> int:
        return len({speaker for _, _, speaker in self.turns})


def read_readers(data: Path) -> list[Reader]:
    folder = data / "speech" / "en"
    readers: dict[str, Reader] = {}
    for row in read_table(folder / "manifest.tsv"):
        if row["speaker"].startswith("ls-"):
            reader = readers.setdefault(row["speaker"], Reader(row["speaker"]))
            reader.clips.append(soundfile.read(folder / row["file"], dtype="float32")[0])
            words = plain_words(row["text"])
            reader.phrases.update(zip(words, words[1:], words[2:], strict=False))
    return [readers[name] for name in sorted(readers)]


def _trimmed(samples: np.ndarray) -> np.ndarray:
    return librosa.effects.trim(samples, top_db=_SILENCE_DECIBELS, frame_length=1024)[0]


def _turns_of(clips: Sequence[np.ndarray], draw: np.random.Generator) -> Iterator[np.ndarray]:
    """Lengths are log-uniform, so three in ten are under 2 s. Each ends at a quiet moment."""
    for number in itertools.cycle(draw.permutation(len(clips))):
        rest = _trimmed(clips[number])
        while len(rest) >= _SHORTEST_TURN * RATE:
            seconds = np.exp(draw.uniform(np.log(_SHORTEST_TURN), np.log(_LONGEST_TURN)))
            cut = round(seconds * RATE)
            if len(rest) - cut < _SHORTEST_TURN * RATE:
                cut = len(rest)
            else:
                power = np.square(rest[cut : cut + 6 * _FRAME]).reshape(12, -1).mean(1)
                cut += int(power.argmin()) * _FRAME // 2 + _FRAME // 4
            if len(turn := _trimmed(rest[:cut])) >= _SHORTEST_TURN * RATE:
                yield turn
            rest = _trimmed(rest[cut:]) if cut < len(rest) else rest[:0]


def assemble(readers: Sequence[Reader], turns: int, draw: np.random.Generator) -> Conversation:
    """Everyone speaks at least once, and nobody twice running unless alone."""
    sources = {reader.name: _turns_of(reader.clips, draw) for reader in readers}
    order = [str(name) for name in draw.permutation(list(sources))]
    while len(order) < turns:
        order.append(str(draw.choice([one for one in sources if one != order[-1]] or order[:1])))
    parts, spans, clock = [], [], 0
    for name in order:
        turn = next(sources[name])
        spans.append((clock / RATE, (clock + len(turn)) / RATE, name))
        parts.append(np.pad(turn, (0, round(draw.uniform(0, _LONGEST_PAUSE) * RATE))))
        clock += len(parts[-1])
    return Conversation(np.concatenate(parts), spans)


def conversations(readers: Sequence[Reader], each: int, seed: int) -> Iterator[Conversation]:
    """This many with each number of speakers, from one to all of the readers."""
    draw = np.random.default_rng(seed)
    for _, count in itertools.product(range(each), range(1, len(readers) + 1)):
        chosen = draw.choice(len(readers), count, replace=False)
        yield assemble([readers[number] for number in chosen], 4 + 4 * count, draw)


def monologue(reader: Reader, seconds: float, seed: int) -> Conversation:
    """One reader's clips again and again, each with a new gain and a new level of noise."""
    draw = np.random.default_rng(seed)
    parts: list[np.ndarray] = []
    while sum(map(len, parts)) < seconds * RATE:
        clip = reader.clips[draw.integers(len(reader.clips))]
        noise = draw.normal(0, clip.std() * 10 ** (-draw.uniform(10, 40) / 20), len(clip))
        parts.append(((clip + noise) * 10 ** (draw.uniform(-20, 0) / 20)).astype(np.float32))
    samples = np.concatenate(parts)
    return Conversation(samples, [(0.0, len(samples) / RATE, reader.name)])


def speaker_at(turns: Sequence[Span], start: float, end: float) -> str:
    """Of the turn that overlaps a span most, or else is nearest."""
    return max(turns, key=lambda turn: min(turn[1], end) - max(turn[0], start))[2]


def true_speakers(
    words: Sequence[dict[str, Any]], turns: Sequence[Span], readers: Sequence[Reader]
) -> list[str]:
    """By the text where only one reader said such a phrase, so that a mistimed word counts too."""
    present = [reader for reader in readers if any(reader.name == turn[2] for turn in turns)]
    plain = [" ".join(plain_words(word["word"])) for word in words]
    speakers = []
    for number, word in enumerate(words):
        phrases = {tuple(plain[first : first + 3]) for first in range(number - 2, number + 1)}
        said = [reader.name for reader in present if phrases & reader.phrases]
        by_time = speaker_at(turns, word["start"], word["end"])
        speakers.append(said[0] if len(said) == 1 else by_time)
    return speakers


def mislabelled(truth: Sequence[str], found: Sequence[str]) -> int:
    """How many are wrong, when labels are matched to speakers one to one as well as can be."""
    counts = crosstab(truth, found).count
    return len(truth) - int(counts[linear_sum_assignment(counts, maximize=True)].sum())
