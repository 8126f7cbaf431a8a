"""Find whole utterances that a decoding left out, as beam search does with a hard sentence."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from shared.speech.engine import Decoding, Passage, Word
from shared.speech.segments import Span, join_spans

Aligned = Sequence[Sequence[Word]]  # one list for each passage

_UTTERANCE_PAUSE_SECONDS = 0.15
_SHORTEST_GAP_SECONDS = 0.8
_MOST_COVERED = 0.25
_MARGIN_SECONDS = 0.25
_ONSET_SECONDS = 0.15
# Generous times to say a word, so that a slow one is not taken for a gap.
_WORD_SECONDS, _BYTE_SECONDS, _DIGIT_SECONDS = 0.2, 0.08, 0.5


def utterances(speech: Sequence[Span]) -> list[Span]:
    return join_spans(speech, _UTTERANCE_PAUSE_SECONDS)


def _said(word: Word) -> Span:
    """Alignment gives what was skipped to the next word, which is really at its span's end."""
    digits = sum(map(str.isdigit, word.text))
    longest = _WORD_SECONDS + _BYTE_SECONDS * len(word.text.encode()) + _DIGIT_SECONDS * digits
    return max(word.start, word.end - longest), word.end


def _onset(word: Word) -> float:
    return min((word.start + word.end) / 2, word.start + _ONSET_SECONDS)


def find_gaps(aligned: Aligned, speech: Sequence[Span]) -> list[Span]:
    """Runs of utterances with next to no words on them, each with a margin of silence."""
    said = [_said(word) for passage in aligned for word in passage]
    spans = utterances(speech)
    runs: list[list[int]] = []
    for number, (start, end) in enumerate(spans):
        covered = sum(max(0.0, min(end, b) - max(start, a)) for a, b in said)
        if covered < _MOST_COVERED * (end - start):
            if not runs or runs[-1][-1] != number - 1:
                runs.append([])
            runs[-1].append(number)
    gaps = []
    for run in runs:
        seconds = sum(spans[number][1] - spans[number][0] for number in run)
        if seconds >= _SHORTEST_GAP_SECONDS and len(run) < len(spans):
            first, last = run[0], run[-1]
            before = spans[first - 1][1] if first else 0.0
            start, end = spans[first][0], spans[last][1]
            after = spans[last + 1][0] if last + 1 < len(spans) else float("inf")
            gaps.append((max(before, start - _MARGIN_SECONDS), min(after, end + _MARGIN_SECONDS)))
    return gaps


def divide(
    decoding: Decoding, aligned: Aligned, gaps: Sequence[Span], speech: Sequence[Span]
) -> list[tuple[Decoding, Aligned]]:
    """What was said before, between and after the gaps."""
    # A word that begins once the speech before a gap has ended was said after the gap.
    borders = [max((end for _, end in speech if end <= start), default=0.0) for start, _ in gaps]
    parts: list[list[tuple[Passage, list[Word]]]] = [[] for _ in range(len(gaps) + 1)]
    for passage, words in zip(decoding.passages, aligned, strict=True):
        for number, part in enumerate(parts):
            own = [word for word in words if bisect.bisect(borders, _onset(word)) == number]
            if own:
                text = "".join(word.text for word in own)
                tokens = tuple(token for word in own for token in word.tokens)
                opens = gaps[number - 1][1] if number else 0.0
                own = [replace(word, start=min(max(word.start, opens), word.end)) for word in own]
                part.append((replace(passage, text=text, tokens=tokens), own))
    return [
        (replace(decoding, passages=tuple(one for one, _ in part)), [words for _, words in part])
        for part in parts
    ]
