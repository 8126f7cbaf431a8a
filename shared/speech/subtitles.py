"""Segments as subtitles that are ready to use."""

import html
import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shared.speech.engine import Word
from shared.speech.segments import Segment

LINE_LENGTH = 42
LONGEST_CUE_SECONDS = 7.0

_SHORTEST_CUE_MILLISECONDS = 800
_PAUSE_SECONDS = 1.0
_CLAUSE_ENDS = tuple(".?!,;:…。？！，、")
# A word with the marks that French sets off by a space. Unspaced text goes in short runs.
_WORD = re.compile(rf"\s*(?:«\s)?\S{{1,{LINE_LENGTH - 6}}}(?:\s[?!:;»](?!\S)){{0,2}}")
# SubRip has no escapes, and players read these as an arrow, a tag or a style.
_SRT_LOOKALIKES = str.maketrans("<>{}", "‹›()")


@dataclass(frozen=True)
class Cue:
    start: int  # milliseconds
    end: int
    text: str


def _spread(text: str, start: float, end: float) -> list[Word]:
    """Words timed by their length, where the model has not timed them."""
    parts = _WORD.findall(text)
    marks = list(itertools.accumulate(map(len, parts), initial=0))
    times = [start + (end - start) * mark / (marks[-1] or 1) for mark in marks]
    return [Word(part, *span) for part, span in zip(parts, itertools.pairwise(times), strict=True)]


def _lines(words: Sequence[Word], width: int = LINE_LENGTH) -> list[str]:
    text = " ".join("".join(word.text for word in words).split())
    return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=width == LINE_LENGTH)


def _groups(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Halve the words until each part fits a cue, at a pause or a clause's end if there is one."""
    pauses = [after.start - before.end for before, after in itertools.pairwise(words)]
    seconds = words[-1].end - words[0].start
    fits = len(_lines(words)) <= 2 and seconds <= LONGEST_CUE_SECONDS
    if not pauses or (fits and max(pauses) < _PAUSE_SECONDS):
        yield words
        return

    def merit(cut: int) -> float:
        clause = words[cut - 1].text.endswith(_CLAUSE_ENDS)
        return (pauses[cut - 1] >= _PAUSE_SECONDS) + clause / 4 - abs(cut / len(words) - 0.5)

    cut = max(range(1, len(words)), key=merit)
    yield from _groups(words[:cut])
    yield from _groups(words[cut:])


def _balanced(words: Sequence[Word]) -> str:
    """As few lines as fit, as even in length as they can be."""
    lines = _lines(words)
    for width in range(LINE_LENGTH // 2, LINE_LENGTH):
        narrower = _lines(words, width)
        if len(narrower) == len(lines) and max(map(len, narrower)) <= LINE_LENGTH:
            return "\n".join(narrower)
    return "\n".join(lines)


def build_cues(segments: Sequence[Segment]) -> list[Cue]:
    """In order, never overlapping or empty, and of two short lines at most."""
    groups = []
    for segment in segments:
        spans = segment.words or [Word(segment.text, segment.start, segment.end)]
        words = [word for span in spans for word in _spread(span.text, span.start, span.end)]
        groups += list(_groups(words)) if words else []
    starts = [round(group[0].start * 1000) for group in groups]
    cues: list[Cue] = []
    for group, start, following in itertools.zip_longest(groups, starts, starts[1:]):
        start = max(start, cues[-1].end if cues else 0)
        end = max(round(group[-1].end * 1000), start + _SHORTEST_CUE_MILLISECONDS)
        end = min(end, start + round(LONGEST_CUE_SECONDS * 1000))
        end = end if following is None else min(end, following)
        cues.append(Cue(start, max(end, start + 1), _balanced(group)))
    return cues


def _times(cue: Cue, decimal_mark: str) -> str:
    def clock(milliseconds: int) -> str:
        minutes, rest = divmod(milliseconds, 60_000)
        return (
            f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{decimal_mark}{rest % 1000:03}"
        )

    return f"{clock(cue.start)} --> {clock(cue.end)}"


def to_srt(cues: Sequence[Cue]) -> str:
    return "".join(
        f"{number}\n{_times(cue, ',')}\n{cue.text.translate(_SRT_LOOKALIKES)}\n\n"
        for number, cue in enumerate(cues, 1)
    )


def to_vtt(cues: Sequence[Cue]) -> str:
    blocks = (f"{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in cues)
    return "WEBVTT\n\n" + "".join(blocks)
