"""Find a recording's language from enough of its speech, or each utterance's own."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shared.audio import SAMPLE_RATE
from shared.audio.chunks import CHUNK_SECONDS, Chunk
from shared.speech.engine import Detect, SpeechOptions
from shared.speech.segments import Span, join_spans
from shared.speech.steps import Steps

Chances = Mapping[str, float]  # of each language

_ENOUGH_SECONDS = 8.0  # of speech, to tell a recording's language
_MOST_CHUNKS_AHEAD = 16
_PAUSE_SECONDS = 0.1  # at which the language may change
_SHORTEST_UTTERANCE = 1.2  # seconds of speech. A shorter one joins its nearer neighbour
_NEAR_SECONDS = 1.5
_SURE_SECONDS = 2.5  # of speech, below which a detection counts for less
_CHANGE_COST, _COST_PAUSE_SECONDS = 2.0, 0.3  # in nats. The cost halves at such a pause
_STRANGER = 0.02  # the prior of a language that is not heard elsewhere in the chunk


def look_ahead(chunks: Iterator[Chunk]) -> tuple[list[Chunk], Chunk | None]:
    """A recording's first chunks, and where to detect its language if not in the very first."""
    first: list[Chunk] = []
    for chunk in itertools.islice(chunks, _MOST_CHUNKS_AHEAD):
        first.append(chunk)
        if chunk.speech_seconds() >= _ENOUGH_SECONDS:
            return first, chunk if len(first) > 1 else None
        if sum(one.seconds for one in first) >= CHUNK_SECONDS:
            break
    if len(first) < 2:
        return first, None
    samples = np.concatenate([chunk.samples for chunk in first])
    return first, Chunk(first[0].start, samples[: CHUNK_SECONDS * SAMPLE_RATE])


def detect(chunk: Chunk, options: SpeechOptions) -> Steps[Chances]:
    """Among the request's candidates. A prompt would sway the answer, so it is left out."""
    chances: Chances = yield Detect(chunk, replace(options, prompt="", keywords=()))
    kept = {code: max(chances[code], 1e-9) for code in options.languages or chances}
    total = sum(kept.values())
    return {code: chance / total for code, chance in kept.items()}


def likeliest(chances: Chances) -> str:
    return max(chances, key=chances.__getitem__)


def _utterances(speech: Sequence[Span]) -> list[Span]:
    spans = join_spans(speech, _PAUSE_SECONDS)
    while True:
        joins = [
            (after[0] - before[1], number)
            for number, (before, after) in enumerate(itertools.pairwise(spans))
            if min(before[1] - before[0], after[1] - after[0]) < _SHORTEST_UTTERANCE
            and after[0] - before[1] < _NEAR_SECONDS
        ]
        if not joins:
            return spans
        _, number = min(joins)
        spans[number : number + 2] = [(spans[number][0], spans[number + 1][1])]


def choose_languages(spans: Sequence[Span], heard: Sequence[Chances]) -> list[str]:
    """Viterbi search, in which a change costs more at a short pause, and a short span says less."""
    seconds = [end - start for start, end in spans]
    share: Counter[str] = Counter()
    for length, chances in zip(seconds, heard, strict=True):
        share.update({code: length * chance / sum(seconds) for code, chance in chances.items()})
    paths: dict[str, tuple[float, list[str]]] = dict.fromkeys(heard[0], (0.0, []))
    for number, chances in enumerate(heard):
        pause = spans[number][0] - spans[number - 1][1] if number else 0.0
        best, path = max(paths.values())
        changed = best - _CHANGE_COST / (1 + pause / _COST_PAUSE_SECONDS), path
        weight = min(1.0, seconds[number] / _SURE_SECONDS)
        for code, chance in chances.items():
            score, path = max(paths[code], changed)
            prior = math.log(_STRANGER + min(share[code], 0.2))
            paths[code] = score + weight * math.log(chance) + prior, [*path, code]
    return max(paths.values())[1]


def split_by_language(chunk: Chunk, options: SpeechOptions) -> Steps[list[tuple[Chunk, str]]]:
    """The chunk in parts of one language each."""
    spans = _utterances(chunk.speech())
    if len(spans) < 2:
        return [(chunk, likeliest((yield from detect(chunk, options))))]
    short_window = replace(options, fast=True)
    heard = yield [detect(chunk.around(span, spans), short_window) for span in spans]
    codes = choose_languages(spans, heard)
    if len(set(codes)) == 1:
        return [(chunk, codes[0])]
    parts = []
    for code, pairs in itertools.groupby(zip(spans, codes, strict=True), lambda pair: pair[1]):
        run = [span for span, _ in pairs]
        parts.append((chunk.around((run[0][0], run[-1][1]), spans), code))
    return parts
