"""Give a transcript's words to the speakers of a recording's turns."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shared.audio.chunks import Chunk
from shared.audio.cuts import FRAME_SECONDS
from shared.speakers.turns import Turn, letters
from shared.speech.engine import Word
from shared.speech.phrases import Phrase
from shared.speech.segments import Segment

_ONLY_SPEAKER = "A"  # of words in a recording in which the segmentation model heard nobody

# Costs are in seconds of speech given to the wrong speaker.
_CHANGE_IN_CLAUSE, _CHANGE_AFTER_CLAUSE, _CHANGE_AFTER_SENTENCE = 0.25, 0.1, 0.01
_SHORTEST_WORD, _LONGEST_WORD = 0.15, 0.6  # as evidence, since alignment stretches some words
_FAR_SECONDS = 1.0  # from a word, at which a turn no longer claims it
_PAUSE_SECONDS = 0.5  # between two words, after which a change is as likely as after a sentence
_SHORTEST_PART = 0.6  # seconds of a turn that are worth a chunk of their own


class _Timeline:
    def __init__(self, turns: Sequence[Turn]) -> None:
        self._turns = sorted(turns, key=lambda turn: turn.start)
        self._starts = [turn.start for turn in self._turns]
        self._ends_so_far = list(itertools.accumulate((turn.end for turn in self._turns), max))

    def around(self, start: float, end: float) -> list[Turn]:
        """The turns that touch a span, and at least the nearest one on each side."""
        first = bisect.bisect_left(self._ends_so_far, start)
        if first:
            first = bisect.bisect_left(self._ends_so_far, self._ends_so_far[first - 1])
        return self._turns[first : bisect.bisect_right(self._starts, end) + 1]

    def claims(self, start: float, end: float) -> dict[str, float]:
        """For each speaker nearby, the share of a span that is theirs, less their distance."""
        shares: dict[str, float] = {}
        gaps: dict[str, float] = {}
        for turn in self.around(start, end):
            overlap = min(end, turn.end) - max(start, turn.start)
            share = max(overlap, 0) / (end - start)
            shares[turn.speaker] = shares.get(turn.speaker, 0) + share
            gaps[turn.speaker] = min(gaps.get(turn.speaker, float("inf")), max(-overlap, 0))
        return {name: shares[name] - gap / (gap + _FAR_SECONDS) for name, gap in gaps.items()}


def _change_cost(before: Word, after: Word) -> float:
    phrase = Phrase(before.text.strip(), before.start, before.end, spaced=True)
    if phrase.ends_sentence or after.start - before.end > _PAUSE_SECONDS:
        return _CHANGE_AFTER_SENTENCE
    return _CHANGE_AFTER_CLAUSE if phrase.ends_clause else _CHANGE_IN_CLAUSE


def _choose_speakers(words: Sequence[Word], timeline: _Timeline) -> list[str]:
    """Viterbi search for the cheapest speakers, where a change inside a sentence costs more.

    So a word in a gap or an overlap, or one that is timed a little off, stays with its sentence.
    """
    costs: dict[str, float] = {}
    parents: list[dict[str, str]] = []
    for number, word in enumerate(words):
        seconds = min(max(word.end - word.start, _SHORTEST_WORD), _LONGEST_WORD)
        claims = timeline.claims(word.start, max(word.end, word.start + 0.01))
        costs = costs or dict.fromkeys(claims, 0.0)
        best = min(costs, key=costs.__getitem__)
        changed = costs[best] + (_change_cost(words[number - 1], word) if number else 0)
        stays = {name for name in claims if costs.get(name, float("inf")) <= changed}
        parents.append({name: name if name in stays else best for name in claims})
        costs = {
            name: (costs[name] if name in stays else changed) - claim * seconds
            for name, claim in claims.items()
        }
    speakers = [min(costs, key=costs.__getitem__)]
    for step in reversed(parents[1:]):
        speakers.append(step[speakers[-1]])
    return speakers[::-1]


def _split(segment: Segment, speakers: Sequence[str]) -> Iterator[Segment]:
    if len(set(speakers)) == 1:
        yield replace(segment, speaker=speakers[0])
        return
    pairs = zip(segment.words, speakers, strict=True)
    for speaker, group in itertools.groupby(pairs, key=lambda pair: pair[1]):
        yield replace(segment.part([word for word, _ in group]), speaker=speaker)


def label_segments(segments: Sequence[Segment], turns: Sequence[Turn]) -> list[Segment]:
    """All of a recording's segments, split where the speaker changes.

    A segment without timed words stays whole, and goes to whoever speaks most of it.
    """
    if not (segments and turns):
        return [replace(segment, speaker=_ONLY_SPEAKER) for segment in segments]
    words = [one.words or (Word(one.text, one.start, one.end),) for one in segments]
    speakers = iter(_choose_speakers([word for some in words for word in some], _Timeline(turns)))
    parts = (
        _split(segment, list(itertools.islice(speakers, len(some))))
        for segment, some in zip(segments, words, strict=True)
    )
    return reletter(list(itertools.chain.from_iterable(parts)), turns)


def reletter(segments: Sequence[Segment], turns: Sequence[Turn]) -> list[Segment]:
    """Put the letters in order of first words, since a voice may be heard and have none."""
    known = {turn.speaker for turn in turns if turn.known}
    unknown = dict.fromkeys(one.speaker for one in segments if one.speaker not in known)
    renamed = dict(zip(unknown, letters(known), strict=False))
    return [replace(one, speaker=renamed.get(one.speaker, one.speaker)) for one in segments]


def _floor_holders(turns: Sequence[Turn]) -> list[Turn]:
    """One turn for each change of speaker. Brief turns and those inside another change nothing."""
    held: list[Turn] = []
    for turn in turns:
        start = max(turn.start, held[-1].end) if held else turn.start
        if held and turn.speaker == held[-1].speaker:
            held[-1] = replace(held[-1], end=max(turn.end, held[-1].end))
        elif turn.end - start >= _SHORTEST_PART:
            held.append(turn)
    return held


def cut_at_changes(chunk: Chunk, turns: Sequence[Turn]) -> Iterator[tuple[Chunk, str]]:
    """For an engine without word times: parts that make up the chunk, each with its speaker."""
    timeline, start, end = _Timeline(turns), chunk.offset, chunk.offset + chunk.seconds
    inside = [
        replace(turn, start=max(turn.start, start) - start, end=min(turn.end, end) - start)
        for turn in timeline.around(start, end)
        if turn.end > start and turn.start < end
    ]
    held = _floor_holders(inside)
    if len(held) < 2:
        claims = timeline.claims(start, end)
        yield chunk, max(claims, key=claims.__getitem__, default=_ONLY_SPEAKER)
        return
    middles = ((before.end + after.start) / 2 for before, after in itertools.pairwise(held))
    cuts = [0, *(round(middle / FRAME_SECONDS) * FRAME_SECONDS for middle in middles)]
    for turn, first, last in zip(held, cuts, [*cuts[1:], None], strict=True):
        yield chunk.between(first, last), turn.speaker
