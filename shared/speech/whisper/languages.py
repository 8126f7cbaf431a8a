"""Find the language of a chunk, and the stretches in it that are in other ones."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shared.audio.chunks import Chunk
from shared.speech import quality
from shared.speech.channels import ENOUGH_SECONDS, Channel
from shared.speech.engine import Decode, Decoding, Detect, DetectSpans, SpeechOptions
from shared.speech.family import Outcome
from shared.speech.segments import Segment, Span, join_spans, length, overlap
from shared.speech.steps import Steps

Chances = Mapping[str, float]  # of each language
Parts = list[tuple[Chunk, str]]  # of a chunk, each with its one language

_PAUSE_SECONDS = 0.1  # at which the language may change
_SHORTEST_UTTERANCE = 1.2  # seconds of speech. A shorter one joins its nearer neighbour
_NEAR_SECONDS = 0.7
_LONGEST_UTTERANCE = 6.0  # a longer one may hide a quick change of speaker, and is cut in two
_SURE_SECONDS = 2.5  # of speech, below which a detection counts for less
_CHANGE_COST, _COST_PAUSE_SECONDS = 2.0, 0.3  # in nats. The cost halves at such a pause
_STRANGER = 0.02  # the prior of a language that is not heard elsewhere in the chunk
_FAMILIAR = 0.2  # added to it, at most, for one that is
_EXPECTED_ODDS = 30.0  # in favour of the language that a request expects, before any evidence
# A language that is new to the recording needs this chance after this many seconds of speech.
_CLEAR_SECONDS, _CLEAR_CHANCES = (1.2, 4.0), (0.85, 0.4)
# Its decoding then needs this mean log-probability, and at most this much less than the usual's.
_LEGIBLE, _SLACK = -0.9, 0.15
# An utterance's text needs no check if its window's language had this chance, and its mean
# log-probability is within this much of the median token's in the chunk.
_SURE_LANGUAGE, _LOG_PROBABILITY_DROP = 0.8, 0.3


def detect(chunk: Chunk, options: SpeechOptions, *, alone: bool = False) -> Steps[Chances]:
    """Among the request's candidates. A prompt would sway the answer, so it is left out."""
    return _among((yield Detect(chunk, replace(options, prompt="", keywords=()), alone)), options)


def _among(chances: Chances, options: SpeechOptions) -> Chances:
    kept = {code: max(chances[code], 1e-9) for code in options.languages or chances}
    total = sum(kept.values())
    return {code: chance / total for code, chance in kept.items()}


def likeliest(chances: Chances) -> str:
    return max(chances, key=chances.__getitem__)


def _halved(chunk: Chunk, start: float, end: float) -> list[Span]:
    if end - start <= _LONGEST_UTTERANCE:
        return [(start, end)]
    cut = chunk.best_cut(start + _SHORTEST_UTTERANCE, end - _SHORTEST_UTTERANCE)
    return _halved(chunk, start, cut) + _halved(chunk, cut, end)


def _utterances(chunk: Chunk) -> list[Span]:
    spans = join_spans(chunk.speech(), _PAUSE_SECONDS)
    while True:
        joins = [
            (after[0] - before[1], number)
            for number, (before, after) in enumerate(itertools.pairwise(spans))
            if min(before[1] - before[0], after[1] - after[0]) < _SHORTEST_UTTERANCE
            and after[0] - before[1] < _NEAR_SECONDS
        ]
        if not joins:
            return [part for span in spans for part in _halved(chunk, *span)]
        _, number = min(joins)
        spans[number : number + 2] = [(spans[number][0], spans[number + 1][1])]


def _shares(spans: Sequence[Span], heard: Sequence[Chances]) -> Chances:
    """Each language's share of the spans' time."""
    share: Counter[str] = Counter()
    for (start, end), chances in zip(spans, heard, strict=True):
        share.update({code: (end - start) * chance for code, chance in chances.items()})
    total = share.total()
    return {code: seconds / total for code, seconds in share.items()}


def choose_languages(
    spans: Sequence[Span], heard: Sequence[Chances], known: Collection[str] = ()
) -> list[str]:
    """Viterbi search, in which a change costs more at a short pause, and a short span says less."""
    seconds, share = [end - start for start, end in spans], _shares(spans, heard)
    paths: dict[str, tuple[float, list[str]]] = dict.fromkeys(heard[0], (0.0, []))
    for number, chances in enumerate(heard):
        pause = spans[number][0] - spans[number - 1][1] if number else 0.0
        best, path = max(paths.values())
        changed = best - _CHANGE_COST / (1 + pause / _COST_PAUSE_SECONDS), path
        weight = min(1.0, seconds[number] / _SURE_SECONDS)
        for code, chance in chances.items():
            score, path = max(paths[code], changed)
            prior = math.log(_STRANGER + min(share[code] + (code in known), _FAMILIAR))
            paths[code] = score + weight * math.log(chance) + prior, [*path, code]
    return max(paths.values())[1]


def _runs(codes: Sequence[str]) -> Iterator[tuple[str, slice]]:
    for code, numbers in itertools.groupby(range(len(codes)), codes.__getitem__):
        run = list(numbers)
        yield code, slice(run[0], run[-1] + 1)


def _reads_well(chunk: Chunk, code: str, usual: str, options: SpeechOptions) -> Steps[bool]:
    """An accent or noise makes a model name odd languages, in which it then finds no words."""
    plain = SpeechOptions(
        max_new_tokens=options.max_new_tokens, fast=True, priority=options.priority
    )

    def merit(language: str) -> Steps[float]:
        decoding: Decoding = yield Decode(chunk, replace(plain, language=language))
        is_text = decoding.text.strip() and not quality.is_loop(decoding, chunk.seconds)
        return decoding.mean_log_probability if is_text else -math.inf

    new, old = yield [merit(code), merit(usual)]
    # No accent misleads for long, so a language that the model writes badly is accepted in time.
    is_legible = new >= _LEGIBLE or chunk.speech_seconds() >= ENOUGH_SECONDS
    return bool(is_legible and new > old - _SLACK)


def _newcomers(
    spans: Sequence[Span], heard: Sequence[Chances], known: Collection[str]
) -> Iterator[tuple[str, Span]]:
    """The stretches that sound like a language not heard before."""
    for code, run in _runs(choose_languages(spans, heard, known)):
        needed = np.interp(length(spans[run]), _CLEAR_SECONDS, _CLEAR_CHANCES, left=math.inf)
        if code not in known and _shares(spans[run], heard[run])[code] >= needed:
            yield code, (spans[run][0][0], spans[run][-1][1])


def _parts(chunk: Chunk, spans: list[Span], codes: Sequence[str]) -> Parts:
    if len(set(codes)) == 1:
        return [(chunk, codes[0])]
    runs = ((spans[run], code) for code, run in _runs(codes))
    return [(chunk.around((run[0][0], run[-1][1]), spans), code) for run, code in runs]


def _detect_apart(
    chunk: Chunk, span: Span, spans: list[Span], options: SpeechOptions
) -> Steps[Chances]:
    if len(spans) == 1:
        return detect(chunk, options)
    return detect(chunk.around(span, spans), replace(options, fast=True), alone=True)


def split_by_language(chunk: Chunk, options: SpeechOptions) -> Steps[Parts]:
    """The chunk in parts of one language each, at the cost of encoding every utterance."""
    spans = _utterances(chunk) or [(0.0, chunk.seconds)]
    heard = yield [_detect_apart(chunk, span, spans, options) for span in spans]
    return _parts(chunk, spans, choose_languages(spans, heard))


def _suspects(spans: Sequence[Span], segments: Sequence[Segment], offset: float) -> list[int]:
    """Whisper skips speech in another language than it was told, or is unsure of what it writes."""
    written = [
        ((part.start - offset, part.end - offset), part.scores, segment.language_probability)
        for segment in segments
        for part in segment.words or (segment,)
    ]
    every = [score.log_probability for segment in segments for score in segment.scores]
    least = statistics.median(every or [0]) - _LOG_PROBABILITY_DROP

    def is_suspect(span: Span) -> bool:
        own = [
            one
            for one in written
            if overlap(one[0], [span]) > min(length([one[0]]), length([span])) / 2
        ]
        scores = [score.log_probability for _, some, _ in own for score in some]
        return (
            not scores
            or statistics.fmean(scores) < least
            or min(one[2] for one in own) < _SURE_LANGUAGE
        )

    return [number for number, span in enumerate(spans) if is_suspect(span)]


def split_before_decoding(chunk: Chunk, channel: Channel, options: SpeechOptions) -> Steps[Parts]:
    """The chunk's own encoding shows which utterances to doubt."""
    spans = _utterances(chunk)
    if length(spans) < _SHORTEST_UTTERANCE or (len(spans) < 2 and channel.language is None):
        return []
    rough = [_among(one, options) for one in (yield DetectSpans(chunk, options, spans))]
    language = channel.language or likeliest(_shares(spans, rough))
    doubted = [number for number, chances in enumerate(rough) if likeliest(chances) != language]
    return (yield from _confirm(chunk, spans, doubted, rough, language, channel, options))


def split_after_decoding(
    chunk: Chunk, outcome: Outcome, channel: Channel, options: SpeechOptions
) -> Steps[Parts]:
    """For a model whose encoding does not show it, the text shows which utterances to doubt."""
    spans, language = _utterances(chunk), outcome.language or channel.language
    if language is None or (len(spans) < 2 and channel.language is None):
        return []
    doubted = _suspects(spans, outcome.segments, chunk.offset)
    return (yield from _confirm(chunk, spans, doubted, None, language, channel, options))


def _confirm(
    chunk: Chunk,
    spans: list[Span],
    doubted: list[int],
    rough: Sequence[Chances] | None,
    language: str,
    channel: Channel,
    options: SpeechOptions,
) -> Steps[Parts]:
    """Encode the doubted utterances apart. Gives no parts if the chunk keeps to `language`."""
    if length([spans[number] for number in doubted]) < _SHORTEST_UTTERANCE:
        return []
    heard = list(rough or ())
    known = channel.known | {language}
    # Where one change is found there are often more, which the neighbours' language has masked.
    for numbers in doubted, [number for number in range(len(spans)) if number not in doubted]:
        apart = yield [_detect_apart(chunk, spans[number], spans, options) for number in numbers]
        if not heard:
            heard = [_among(dict.fromkeys(apart[0], 0.0) | {language: 1.0}, options)] * len(spans)
        for number, own in zip(numbers, apart, strict=True):
            weights = (
                {code: math.sqrt(chance) for code, chance in rough[number].items()} if rough else {}
            )
            if expected := options.expected_language:
                weights[expected] = weights.get(expected, 1.0) * _EXPECTED_ODDS
            own = {code: chance * weights.get(code, 1.0) for code, chance in own.items()}
            heard[number] = _among(own, options)
        for code, span in _newcomers(spans, heard, set(known)):
            part = chunk.around(span, spans)
            if code not in known and (yield from _reads_well(part, code, language, options)):
                known.add(code)
        narrowed = [{code: chances[code] for code in sorted(known)} for chances in heard]
        codes = choose_languages(spans, narrowed, known)
        if set(codes) == {language}:
            return []
    parts = _parts(chunk, spans, codes)
    channel.earlier |= known
    channel.language = max(parts, key=lambda part: part[0].seconds)[1]
    return parts
