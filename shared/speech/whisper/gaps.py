"""Find speech that a decoding left out, as Whisper does with a hard or a repeated sentence."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shared.speech.engine import Decoding, Passage, Word
from shared.speech.quality import spoken_length
from shared.speech.segments import Span, join_spans, overlap

Aligned = Sequence[Sequence[Word]]  # one list for each passage

_UTTERANCE_PAUSE_SECONDS = 0.15
_MOST_COVERED = 0.25  # of an utterance that was skipped whole
_LEAST_COVERED = 0.7  # of one that was transcribed whole
_CRAMMED_LETTERS, _CRAMMED_SECONDS = 16, 0.2
_SHORTEST_GAP_SECONDS = 0.8
# Inside an utterance no pause marks the edges, so only a long hole is sure to be one.
SHORTEST_HOLE_SECONDS = 2.0
_MARGIN_SECONDS = 0.25
_ONSET_SECONDS = 0.15
_SLOW_LETTERS_A_SECOND = 12
# Generous times to say a word, so that a slow one is not taken for a gap.
_WORD_SECONDS, _LETTER_SECONDS, _DIGIT_SECONDS = 0.2, 0.08, 0.5


@dataclass(frozen=True)
class Gap:
    start: float
    end: float
    follows: float  # when the transcribed speech before it ends


def utterances(speech: Sequence[Span]) -> list[Span]:
    return join_spans(speech, _UTTERANCE_PAUSE_SECONDS)


def _said(word: Word) -> Span:
    """Alignment gives what was skipped to the next word, which is really at its span's end."""
    digits = sum(map(str.isdigit, word.text))
    longest = _WORD_SECONDS + _LETTER_SECONDS * spoken_length(word.text) + _DIGIT_SECONDS * digits
    return max(word.start, word.end - longest), word.end


def _covered(utterance: Span, said: Sequence[Span]) -> float:
    return overlap(utterance, said) / (utterance[1] - utterance[0])


def _stretches(utterance: Span, said: Sequence[Span]) -> list[tuple[Span, bool]]:
    """The utterance in parts, each with whether it was skipped."""
    start, end = utterance
    inside = [(max(start, a), min(end, b)) for a, b in said if a < end and b > start]
    if end > start and _covered(utterance, said) < _MOST_COVERED:
        return [(utterance, True)]
    edges = itertools.pairwise([start, *itertools.chain(*inside), end])
    return [
        ((a, b), number % 2 == 0 and b - a >= SHORTEST_HOLE_SECONDS)
        for number, (a, b) in enumerate(edges)
        if b > a
    ]


def find_gaps(aligned: Aligned, speech: Sequence[Span]) -> list[Gap]:
    """Runs of speech with next to no words on them, each with a margin of silence."""
    said = [_said(word) for passage in aligned for word in passage]
    stretches = (part for one in utterances(speech) for part in _stretches(one, said))
    runs = [
        (skipped, [span for span, _ in run])
        for skipped, run in itertools.groupby(stretches, lambda part: part[1])
    ]
    gaps = []
    for number, (skipped, spans) in enumerate(runs):
        if skipped and len(runs) > 1 and sum(b - a for a, b in spans) >= _SHORTEST_GAP_SECONDS:
            before = runs[number - 1][1][-1][1] if number else 0.0
            after = runs[number + 1][1][0][0] if number + 1 < len(runs) else spans[-1][1]
            start, end = spans[0][0] - _MARGIN_SECONDS, spans[-1][1] + _MARGIN_SECONDS
            gaps.append(Gap(max(before, start), min(after, end), before))
    return gaps


def looks_skipped(decoding: Decoding, speech: Sequence[Span]) -> bool:
    """From timestamps alone: whether a passage, or the time between two, has too little text."""
    clock = 0.0
    for passage in decoding.passages:
        start, end = passage.start or clock, math.inf if passage.end is None else passage.end
        slowly = spoken_length(passage.text) / _SLOW_LETTERS_A_SECOND
        before, inside = overlap((clock, start), speech), overlap((start, end), speech)
        if max(before, inside - slowly) >= _SHORTEST_GAP_SECONDS:
            return True
        clock = end
    return False


def is_miscounted(aligned: Aligned, speech: Sequence[Span]) -> bool:
    """Whether the words fit the speech as badly as a repeat too many or too few makes them.

    One too many is crammed into no time. With one too few, words straddle two utterances.
    """
    words = [word for passage in aligned for word in passage]
    # By letters, since in a script without spaces each character is timed as a word.
    letters = [word for word in words for _ in range(spoken_length(word.text))]
    runs = zip(letters, letters[_CRAMMED_LETTERS - 1 :], strict=False)
    if any(last.end - first.start < _CRAMMED_SECONDS for first, last in runs):
        return True
    said = [_said(word) for word in words]
    return any(
        end - start >= _SHORTEST_GAP_SECONDS
        and _MOST_COVERED <= _covered((start, end), said) < _LEAST_COVERED
        for start, end in utterances(speech)
    )


def divide(
    decoding: Decoding, aligned: Aligned, gaps: Sequence[Gap]
) -> list[tuple[Decoding, Aligned]]:
    """What was said before, between and after the gaps."""
    borders = [gap.follows for gap in gaps]

    def side(word: Word) -> int:
        """A word that begins once the speech before a gap has ended was said after the gap."""
        onset = min((word.start + word.end) / 2, word.start + _ONSET_SECONDS)
        return bisect.bisect(borders, onset)

    parts: list[list[tuple[Passage, list[Word]]]] = [[] for _ in range(len(gaps) + 1)]
    for passage, words in zip(decoding.passages, aligned, strict=True):
        for number, run in itertools.groupby(words, side):
            opens = gaps[number - 1].end if number else 0.0
            own = [replace(word, start=min(max(word.start, opens), word.end)) for word in run]
            text = "".join(word.text for word in own)
            tokens = tuple(token for word in own for token in word.tokens)
            scores = tuple(score for word in own for score in word.scores)
            parts[number].append((replace(passage, text=text, tokens=tokens, scores=scores), own))
    return [
        (replace(decoding, passages=tuple(one for one, _ in part)), [words for _, words in part])
        for part in parts
    ]
