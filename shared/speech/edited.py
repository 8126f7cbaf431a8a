"""Read back a `verbose_json` reply, which a person may have edited."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from shared import cancellation, values
from shared.errors import TooLargeError
from shared.speech.engine import Word
from shared.speech.segments import Segment, with_space

MOST_CHARACTERS = 2_000_000  # more than a day of speech

_LATEST_SECONDS = 1e7
_LONGEST_TEXT, _LONGEST_LABEL = 20_000, 100


def _entries(reply: Mapping[str, Any], name: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each with its name for an error."""
    given = reply.get(name)
    if not isinstance(given, list) or not all(isinstance(one, Mapping) for one in given):
        raise values.refusal(name, "a list of objects, as verbose_json has it", given)
    return ((f"{name}[{number}]", one) for number, one in enumerate(cancellation.checked(given)))


def _timed(name: str, entry: Mapping[str, Any], text_field: str) -> Word:
    start = values.to_number(f"{name}.start", entry.get("start"), 0, _LATEST_SECONDS)
    end = values.to_number(f"{name}.end", entry.get("end"), start, _LATEST_SECONDS)
    return Word(
        values.to_text(f"{name}.{text_field}", entry.get(text_field), _LONGEST_TEXT), start, end
    )


def _label(name: str, value: Any) -> str | None:
    return None if value is None else values.to_text(name, value, _LONGEST_LABEL).strip() or None


def _take_words(segment: Segment, words: deque[tuple[Word, Any]]) -> list[Word]:
    """The next words: those that spell the segment or, if it was edited, those in its time."""
    letters, count, spelt = "".join(segment.text.split()), 0, 0
    for word, _ in words:
        own = "".join(word.text.split())
        if spelt == len(letters) or not letters.startswith(own, spelt):
            break
        count, spelt = count + 1, spelt + len(own)
    if letters and spelt == len(letters):
        return [words.popleft()[0] for _ in range(count)]
    while words and words[0][0].start < segment.start >= words[0][0].end:
        words.popleft()  # of a segment that was deleted
    taken, speaker = [], words[0][1] if words else None
    while words and words[0][0].start < segment.end and words[0][1] == speaker:
        taken.append(words.popleft()[0])
    return taken


def _with_words(segment: Segment, words: list[Word]) -> Segment:
    """A segment's own times win over its words', since those are what an editor changes."""
    if words and (words[0].start, words[-1].end) == (segment.start, segment.end):
        return replace(segment, words=tuple(words))
    first = min((word.start for word in words), default=0.0)
    length = max((word.end for word in words), default=0.0) - first

    def moved(time: float) -> float:
        return segment.start + (time - first) / length * (segment.end - segment.start)

    stretched = (replace(word, start=moved(word.start), end=moved(word.end)) for word in words)
    return replace(segment, words=tuple(stretched) if length else (), pinned=True)


def read_segments(reply: Mapping[str, Any]) -> list[Segment]:
    """In the order of their times."""
    listed = _entries(reply, "words") if reply.get("words") else ()
    given = ((_timed(name, one, "word"), one.get("speaker")) for name, one in listed)
    # A blank word fits any text, so every segment would search through all of them.
    words = deque((word, speaker) for word, speaker in given if word.text.strip())
    # OpenAI's own replies name the language in full, and then it counts as unknown.
    spoken = _label("language", reply.get("language"))
    spoken = spoken if spoken and len(spoken) == 2 else None
    segments, characters = [], sum(len(word.text) for word, _ in words) // 2
    for name, entry in _entries(reply, "segments"):
        timed = _timed(name, entry, "text")
        if (characters := characters + len(timed.text)) > MOST_CHARACTERS:
            message = f"A transcript may have at most {MOST_CHARACTERS:,} characters"
            raise TooLargeError(message, parameter="segments")
        language = _label(f"{name}.language", entry.get("language")) or spoken
        if reply.get("task") == "translate":
            language = "en"
        speaker = _label(f"{name}.speaker", entry.get("speaker"))
        text = with_space(timed.text, language)
        segment = Segment(text, timed.start, timed.end, speaker=speaker, language=language)
        segments.append(_with_words(segment, _take_words(segment, words)))
    return sorted(segments, key=lambda segment: segment.start)
