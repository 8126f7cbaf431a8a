"""Place a chunk's passages and words on the recording's clock."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shared.speech.engine import UNSPACED_LANGUAGES, Decoding, Word
from shared.speech.quality import compression_ratio

Span = tuple[float, float]

_PAUSE_SECONDS = 0.3  # no word holds a longer silence
_SOFT_EDGE_SECONDS = 0.1  # the voice detector misses about this much at a word's edge
_TAIL_SECONDS = 0.35  # it hears speech end later than alignment does, by up to this much


@dataclass(frozen=True)
class Segment:
    text: str  # with the space before it
    start: float
    end: float
    words: tuple[Word, ...] = ()
    tokens: tuple[int, ...] = ()
    chunk_start: float = 0.0
    temperature: float = 0.0
    mean_log_probability: float = 0.0
    compression_ratio: float = 0.0
    no_speech_probability: float = 0.0
    speaker: str | None = None


def join_spans(spans: Sequence[Span], pause: float = _PAUSE_SECONDS) -> list[Span]:
    joined: list[Span] = []
    for start, end in spans:
        if joined and start - joined[-1][1] < pause:
            joined[-1] = (joined[-1][0], end)
        else:
            joined.append((start, end))
    return joined


def fit_to_speech(word: Word, speech: Sequence[Span]) -> Word:
    """Alignment gives each pause to a word beside it. Keep the part in which someone speaks."""
    touched = [(start, end) for start, end in speech if start < word.end and end > word.start]
    if not touched:
        return word
    start, end = max(
        touched, key=lambda span: min(word.end, span[1] - _TAIL_SECONDS) - max(word.start, span[0])
    )
    resumes = next((later for later, _ in speech if later > end), None)
    only_in_tail = word.start > max(start, end - _TAIL_SECONDS - _SOFT_EDGE_SECONDS / 2)
    if only_in_tail and word.end > end + _PAUSE_SECONDS and resumes is not None:
        # It begins as one utterance ends and fills the pause, so it opens the next.
        return replace(word, start=resumes - _SOFT_EDGE_SECONDS, end=resumes)
    return replace(
        word,
        start=max(word.start, start - _SOFT_EDGE_SECONDS),
        end=min(word.end, end + _SOFT_EDGE_SECONDS),
    )


def build_segments(
    decoding: Decoding,
    words: Sequence[Sequence[Word]] | None,
    offset: float,
    span: Span,
    temperature: float,
) -> list[Segment]:
    """Segments in order and inside a span of the chunk, whatever the model said."""
    clock, limit = span

    def place(seconds: float) -> float:
        nonlocal clock
        clock = min(max(clock, seconds), limit)
        return round(offset + clock, 3)

    segments: list[Segment] = []
    for number, passage in enumerate(decoding.passages):
        if not passage.text.strip():
            continue
        spaced = segments or passage.text[0].isspace() or decoding.language in UNSPACED_LANGUAGES
        space = "" if spaced else " "
        timed = [Word(w.text, place(w.start), place(w.end)) for w in words[number]] if words else []
        if timed:
            timed[0] = replace(timed[0], text=space + timed[0].text)
            start, end = timed[0].start, timed[-1].end
        else:
            start = place(passage.start or 0.0)
            end = place(limit if passage.end is None else passage.end)
        segments.append(
            Segment(
                space + passage.text,
                start,
                end,
                tuple(timed),
                passage.tokens,
                offset,
                temperature,
                passage.mean_log_probability,
                compression_ratio(passage.text),
                decoding.no_speech_probability,
            )
        )
    return segments
