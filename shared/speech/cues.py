"""Lay segments out as subtitle cues: where each begins and ends, and where its lines break."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shared import cancellation, values
from shared.options import Parameters
from shared.speech.phrases import Phrase, split_phrases, width
from shared.speech.segments import Segment

_LONG_PAUSE_SECONDS = 1.0  # no cue stays on screen through one
_PAUSE_SECONDS = 0.25
_NUDGE_SECONDS = 0.25  # a speaker's cue ends early for the next, if they overlap by no more
_MOST_PHRASES = 64  # in a cue, which bounds the search for breaks however wide the layout is

# What a break between two cues costs. A negative cost is a break worth making for its own sake.
_AT_SENTENCE, _AT_PAUSE, _AT_CLAUSE, _IN_CLAUSE = -2.0, -1.0, 1.0, 4.0
_TOO_SHORT = 20.0
_UNEVEN = 2.0  # times the square of how full a cue is, so that two are of like length
# What a line break costs, beside the square of each line's share of the width.
_LINE_IN_CLAUSE = 0.12


@dataclass(frozen=True)
class CueLayout:
    max_line_width: int = 42
    max_line_count: int = 2
    min_cue_seconds: float = 0.83
    max_cue_seconds: float = 7.0


@dataclass(frozen=True)
class Cue:
    start: int  # milliseconds
    end: int
    text: str
    speaker: str | None = None


DEFAULT_LAYOUT = CueLayout()


def read_layout(parameters: Parameters) -> CueLayout:
    default = DEFAULT_LAYOUT
    longest = parameters.number("max_cue_seconds", default.max_cue_seconds, 0.1, 60)
    shortest = parameters.number("min_cue_seconds", min(default.min_cue_seconds, longest), 0, 60)
    if shortest > longest:
        allowed = f"at most max_cue_seconds, which is {longest:g}"
        raise values.refusal("min_cue_seconds", allowed, shortest)
    return CueLayout(
        parameters.integer("max_line_width", default.max_line_width, 2, 200),
        parameters.integer("max_line_count", default.max_line_count, 1, 6),
        shortest,
        longest,
    )


def name_prefix(speaker: str | None) -> str:
    return f"{' '.join(speaker.split())}: " if speaker else ""


@dataclass
class _Run:
    """What one speaker says between long pauses."""

    speaker: str | None
    phrases: list[Phrase]
    indent: int = 0  # room for the speaker's name
    indents_all: bool = False  # another speaker's cue may come between any two of its own
    room_until: float = math.inf  # when the next run starts


def _runs(segments: Sequence[Segment], layout: CueLayout) -> list[_Run]:
    runs: list[_Run] = []
    clocks: dict[str | None, float] = {}
    for segment in cancellation.checked(segments):
        speaker = segment.speaker
        if segment.start < round(clocks.get(speaker, 0.0), 3) - 0.001:
            clocks[speaker] = -math.inf  # an edit made two overlap, and each keeps its times
        for phrase in split_phrases(segment, layout.max_line_width):
            clock = clocks.get(speaker, 0.0)
            start = max(phrase.start, clock)
            clocks[speaker] = max(start, phrase.end)
            if not runs or runs[-1].speaker != speaker or start - clock >= _LONG_PAUSE_SECONDS:
                runs.append(_Run(speaker, []))
            runs[-1].phrases.append(replace(phrase, start=start, end=clocks[speaker]))
    runs.sort(key=lambda run: run.phrases[0].start)
    pairs = list(itertools.pairwise(runs))
    overlaps = any(after.phrases[0].start < before.phrases[-1].end for before, after in pairs)
    for before, after in pairs:
        before.room_until = after.phrases[0].start
    for number, run in enumerate(runs):
        if overlaps or not number or runs[number - 1].speaker != run.speaker:
            run.indent, run.indents_all = width(name_prefix(run.speaker)), overlaps
    return runs


def _break_cost(before: Phrase, after: Phrase) -> float:
    pause = after.start - before.end
    if before.hangs:
        return 2 * _IN_CLAUSE
    if before.ends_sentence:
        return _AT_SENTENCE
    if before.ends_segment or pause >= (1 if before.ends_clause else 2) * _PAUSE_SECONDS:
        return _AT_PAUSE
    return (_AT_CLAUSE if before.ends_clause else _IN_CLAUSE) - 4 * pause


def _cue_spans(run: _Run, layout: CueLayout) -> Iterator[tuple[int, int]]:
    """The cheapest way to divide a run's phrases among cues, by dynamic programming."""
    phrases, count = run.phrases, len(run.phrases)
    widths = [width(phrase.text) for phrase in phrases]
    breaks = [*itertools.starmap(_break_cost, itertools.pairwise(phrases)), 0.0]
    next_starts = [*(phrase.start for phrase in phrases[1:]), run.room_until]
    capacity = layout.max_line_width * layout.max_line_count
    costs, ends = [0.0] * (count + 1), [count] * count
    for first in cancellation.checked(reversed(range(count))):
        start, costs[first] = phrases[first].start, math.inf
        lines, used, total = 1, run.indent if run.indents_all or not first else 0, 0
        for last in range(first, min(count, first + _MOST_PHRASES)):
            used += widths[last] + (last > first and phrases[last].spaced)
            total += widths[last] + 1
            if last > first:
                if used > layout.max_line_width:
                    lines, used = lines + 1, widths[last]
                too_long = phrases[last].end - start > layout.max_cue_seconds
                if too_long or lines > layout.max_line_count:
                    break
            room = max(next_starts[last], phrases[last].end) - start
            cost = costs[last + 1] + breaks[last] + _UNEVEN * (total / capacity) ** 2
            cost += _TOO_SHORT * (room < layout.min_cue_seconds)
            if cost < costs[first]:
                costs[first], ends[first] = cost, last + 1
    first = 0
    while first < count:
        yield first, ends[first]
        first = ends[first]


def _join(phrases: Sequence[Phrase]) -> str:
    return "".join(" " * phrase.spaced + phrase.text for phrase in phrases).lstrip(" ")


def _lines(phrases: Sequence[Phrase], indent: int, widest: int) -> str:
    """As few lines as fit, of like length, and broken at punctuation where that is near."""

    @functools.cache
    def best(first: int) -> tuple[int, float, tuple[str, ...]]:
        if first == len(phrases):
            return 0, 0.0, ()
        choices, used = list[tuple[int, float, int]](), 0 if first else indent
        for end, last in enumerate(phrases[first:], first + 1):
            used += width(last.text) + (end > first + 1 and last.spaced)
            if choices and used > widest:
                break
            count, cost, _ = best(end)
            loose = end < len(phrases) and not (last.ends_sentence or last.ends_clause)
            choices.append((count + 1, cost + (used / widest) ** 2 + _LINE_IN_CLAUSE * loose, end))
        count, cost, end = min(choices)
        return count, cost, (_join(phrases[first:end]), *best(end)[2])

    if indent + width(text := _join(phrases)) <= widest:
        return text
    for first in reversed(range(len(phrases))):  # so that the recursion stays shallow
        best(first)
    return "\n".join(best(0)[2])


def build_cues(segments: Sequence[Segment], layout: CueLayout = DEFAULT_LAYOUT) -> list[Cue]:
    """In order and never empty. Two overlap only where their segments do."""
    shortest, longest = round(layout.min_cue_seconds * 1000), round(layout.max_cue_seconds * 1000)
    spoken = []
    for run in _runs(segments, layout):
        for first, last in cancellation.checked(_cue_spans(run, layout)):
            own, indent = run.phrases[first:last], run.indent * (run.indents_all or not first)
            start, end = round(own[0].start * 1000), round(own[-1].end * 1000)
            # Only a single phrase can outlast the limit, and it does so only by an edit.
            end = end if own[-1].pinned else min(end, start + longest)
            spoken.append(Cue(start, end, _lines(own, indent, layout.max_line_width), run.speaker))
    spoken.sort(key=lambda cue: cue.start)
    cues: list[Cue] = []
    for cue, following in itertools.pairwise([*spoken, None]):
        assert cue
        start = max(cue.start, cues[-1].start + 1 if cues else 0)
        grown = min(start + shortest, following.start) if following else start + shortest
        same_speaker = bool(cues) and cues[-1].speaker == cue.speaker
        if same_speaker and 0 < cues[-1].end - start <= 1000 * _NUDGE_SECONDS:
            cues[-1] = replace(cues[-1], end=start)
        cues.append(replace(cue, start=start, end=max(cue.end, grown, start + 1)))
    return cues
