"""Place a chunk's passages and words on the recording's clock."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from shared.speech.engine import UNSPACED_LANGUAGES, Decoding, Passage, TokenScore, Word
from shared.speech.quality import compression_ratio

Span = tuple[float, float]

_PAUSE_SECONDS = 0.3  # no word holds a longer silence
_SOFT_EDGE_SECONDS = 0.1  # the voice detector misses about this much at a word's edge
_TAIL_SECONDS = 0.35  # it hears speech end later than alignment does, by up to this much
_SCRAP_SECONDS = 0.8  # by which a timestamp may miss the pause that it means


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
    language: str | None = None
    scores: tuple[TokenScore, ...] = ()
    speech: tuple[Span, ...] = ()  # when someone speaks in it, which places words with no times
    language_probability: float = 1.0  # in the window that it was decoded from
    pinned: bool = False  # its start and end were given, and subtitles keep them

    def part(self, words: Sequence[Word]) -> "Segment":
        """The segment that a run of its words makes."""
        return replace(
            self,
            text="".join(word.text for word in words),
            start=words[0].start,
            end=words[-1].end,
            words=tuple(words),
            tokens=tuple(token for word in words for token in word.tokens),
            scores=tuple(score for word in words for score in word.scores),
        )


@dataclass
class Transcript:
    seconds: float
    language: str | None
    segments: list[Segment] = field(default_factory=list)
    truncated: bool = False

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


def with_space(text: str, language: str | None) -> str:
    """A segment's text as it joins that of the one before."""
    return text if text[:1].isspace() or language in UNSPACED_LANGUAGES else f" {text}"


def length(spans: Sequence[Span]) -> float:
    return sum(end - start for start, end in spans)


def overlap(span: Span, others: Sequence[Span]) -> float:
    start, end = span
    return sum(max(0.0, min(end, b) - max(start, a)) for a, b in others)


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
    touched = [(a, b) for a, b in speech if a - _SOFT_EDGE_SECONDS < word.end and b > word.start]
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


def split_at_pauses(segment: Segment, pause: float) -> Iterator[Segment]:
    words, first = segment.words, 0
    for number, (before, after) in enumerate(itertools.pairwise(words), 1):
        if after.start - before.end >= pause:
            yield segment.part(words[first:number])
            first = number
    yield segment.part(words[first:]) if first else segment


def _speech_within(span: Span, speech: Sequence[Span]) -> list[Span]:
    """Less a scrap at either end, which belongs to the speech next door."""
    start, end = span
    inside = [(a, b) for a, b in speech if a < end and b > start]
    own = [
        (a, b) for a, b in inside if min(b, end) - max(a, start) >= min(_SCRAP_SECONDS, (b - a) / 2)
    ]
    return own or inside


def _snapped(passages: Sequence[Passage], limit: float, speech: Sequence[Span]) -> list[Span]:
    """Whisper's timestamps are coarse and take in pauses, so each moves to the speech near it."""
    spans = []
    for passage in passages:
        start, end = passage.start or 0.0, limit if passage.end is None else passage.end
        if own := _speech_within((start, end), speech):
            first, last = own[0][0], own[-1][1]
            start = start if start - first > _SCRAP_SECONDS else first - _SOFT_EDGE_SECONDS
            end = end if last - end > _SCRAP_SECONDS else last
            # With no timestamps, a clip that is all speech keeps its own length.
            start = 0.0 if passage.start is None and first < _PAUSE_SECONDS else start
            end = limit if passage.end is None and limit - last < _PAUSE_SECONDS else end
        spans.append((start, end))
    return spans


def build_segments(
    decoding: Decoding,
    words: Sequence[Sequence[Word]] | None,
    offset: float,
    span: Span,
    temperature: float,
    speech: Sequence[Span] = (),
) -> list[Segment]:
    """Segments in order and inside a span of the chunk, whatever the model said."""
    clock, limit = span

    def place(seconds: float) -> float:
        nonlocal clock
        clock = min(max(clock, seconds), limit)
        return round(offset + clock, 3)

    segments: list[Segment] = []
    spans = _snapped(decoding.passages, limit, speech)
    for number, passage in enumerate(decoding.passages):
        if not passage.text.strip():
            continue
        space = (
            ""
            if segments
            else with_space(passage.text, decoding.language).removesuffix(passage.text)
        )
        own = words[number] if words else []
        timed = [replace(word, start=place(word.start), end=place(word.end)) for word in own]
        if timed:
            timed[0] = replace(timed[0], text=space + timed[0].text)
            start, end = timed[0].start, timed[-1].end
        else:
            start, end = map(place, spans[number])
        heard = ((max(offset + a, start), min(offset + b, end)) for a, b in speech)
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
                compression_ratio(passage.text.encode()),
                decoding.no_speech_probability,
                language=decoding.language,
                language_probability=decoding.language_probability,
                scores=passage.scores,
                speech=tuple((a, b) for a, b in heard if a < b),
            )
        )
    return segments
