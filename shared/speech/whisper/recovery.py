"""Get one chunk's whole text: retry a loop, resume what was left, and fill what was skipped."""

import math
from dataclasses import replace

from shared.audio.chunks import Chunk
from shared.speech import quality
from shared.speech.engine import Abilities, Align, Decode, Decoding, SpeechOptions
from shared.speech.family import Outcome
from shared.speech.respelling import respell
from shared.speech.segments import Segment, Span, build_segments, fit_to_speech, join_spans, length
from shared.speech.steps import Steps
from shared.speech.whisper.gaps import (
    SHORTEST_HOLE_SECONDS,
    Aligned,
    Gap,
    divide,
    find_gaps,
    is_miscounted,
    looks_skipped,
    overlap,
    utterances,
)

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_RETRIES_WHEN_UNSURE = 2  # hotter samples than these are almost never the likelier
_LONG_CHUNK_SECONDS = 8.0
_SHORTEST_SPLIT_SECONDS = 2.0
_SMALLEST_SPLIT_LIMIT = 100  # a lower token limit was meant to cut the text short
_LEAST_LEFTOVER_SECONDS = 0.7
_TIMESTAMP_SLACK_SECONDS = 0.3
_LEAST_PROGRESS_SECONDS = 1.0


class Recovery:
    def __init__(self, abilities: Abilities) -> None:
        self._abilities = abilities

    def decode_with_fallback(self, chunk: Chunk, options: SpeechOptions) -> Steps[Outcome]:
        keywords = options.keywords if self._abilities.token_scores else ()
        plain = replace(options, keywords=()) if keywords else options
        decoding: Decoding = yield Decode(chunk, _seeded(plain, chunk, 0))
        language = options.language or decoding.language
        options, plain = replace(options, language=language), replace(plain, language=language)
        temperature = options.temperature
        if options.retries:
            # Where words can be timed, that shows whether repeats were counted right.
            checkable = self._abilities.word_times and decoding.finished
            repeats = not checkable and _repeats(decoding)
            if _needs_splitting(chunk, decoding, options, repeats=repeats):
                return (yield from self._decode_halves(chunk, options))
            decoding, temperature = yield from _retry_hotter(chunk, decoding, plain)
        if quality.is_not_speech(decoding):
            return Outcome()
        if keywords and decoding.text.strip():
            prompted = yield Decode(chunk, _seeded(options, chunk, 0))
            decoding = respell(decoding, prompted, keywords)
        rest, aligned = _leftover(chunk, decoding), None
        if rest and decoding.finished and self._abilities.word_times:
            # Timestamps can run early, and then what follows the last one has been heard already.
            aligned = yield Align(chunk, options, decoding)
            ends = [word.end for passage in aligned for word in passage]
            rest = _speech_after(chunk, max([rest.offset - chunk.offset, *ends]))
        if rest:
            closed = tuple(passage for passage in decoding.passages if passage.end is not None)
            decoding = replace(decoding, passages=closed, finished=True)
        seconds = rest.offset - chunk.offset if rest else chunk.seconds
        decoded = Align(chunk, options, decoding)
        outcome = yield from self._segments(decoded, seconds, temperature, aligned)
        return outcome + (yield from self.decode_with_fallback(rest, options)) if rest else outcome

    def _decode_halves(self, chunk: Chunk, options: SpeechOptions) -> Steps[Outcome]:
        # On a CPU two whole windows would double the encoder's cost. A GPU has captured only those.
        options = replace(options, fast=options.fast or not self._abilities.on_gpu)
        halves = [self.decode_with_fallback(half, options) for half in chunk.halves()]
        return sum((yield halves), Outcome())

    def _may_skip(self, decoded: Align, speech: list[Span]) -> bool:
        """Greedy decoding with timestamps seldom skips, so it is checked only on a sign of that."""
        chunk, options, decoding = decoded.chunk, decoded.options, decoded.decoding
        if not (options.retries and self._abilities.word_times and decoding.finished):
            return False
        if _repeats(decoding):
            return True
        if options.beams == 1 and options.segment_times:
            return looks_skipped(decoding, speech)
        if chunk.seconds >= _LONG_CHUNK_SECONDS:
            return True
        has_room = len(utterances(speech)) > 1 or length(speech) > 2 * SHORTEST_HOLE_SECONDS
        return has_room and not quality.is_ample(decoding, length(speech))

    def _segments(
        self, decoded: Align, seconds: float, temperature: float, aligned: Aligned | None
    ) -> Steps[Outcome]:
        """Segments for the chunk's first `seconds`, with any skipped speech decoded apart."""
        chunk, options, decoding = decoded.chunk, decoded.options, decoded.decoding
        outcome = Outcome([], not decoding.finished, decoding.language)
        speech = [(a, min(b, seconds)) for a, b in chunk.speech() if a < seconds]
        may_skip = self._may_skip(decoded, speech)
        if not (decoding.text.strip() and (options.word_times or may_skip or aligned)):
            outcome.segments = build_segments(
                decoding, None, chunk.offset, (0, seconds), temperature, join_spans(speech)
            )
            return outcome
        if aligned is None:
            aligned = yield decoded
        recount = may_skip and seconds == chunk.seconds and _repeats(decoding)
        doubtful = recount and is_miscounted(aligned, speech)
        if doubtful and _needs_splitting(chunk, decoding, options, repeats=True):
            return (yield from self._decode_halves(chunk, options))
        gaps = find_gaps(aligned, speech) if may_skip else []
        starts, ends = [0.0, *(gap.end for gap in gaps)], [*(gap.start for gap in gaps), seconds]
        spoken = join_spans(speech)
        patches = yield [self._fill(chunk, gap, options) for gap in gaps]
        for number, (part, words) in enumerate(divide(decoding, aligned, gaps)):
            if number:
                outcome.segments += patches[number - 1]
            fitted = [[fit_to_speech(word, spoken) for word in passage] for passage in words]
            span = starts[number], ends[number]
            outcome.segments += build_segments(part, fitted, chunk.offset, span, temperature)
        return outcome

    def _fill(self, chunk: Chunk, gap: Gap, options: SpeechOptions) -> Steps[list[Segment]]:
        # A gap is short, and the whole window would double the cost of its chunk.
        short_window = replace(options, fast=True)
        patch = yield from self.decode_with_fallback(
            chunk.between(gap.start, gap.end), short_window
        )
        # Laughter and singing leave gaps too, for which a model invents words.
        return [
            segment
            for segment in patch.segments
            if quality.is_surely_speech(segment.mean_log_probability, segment.no_speech_probability)
        ]


def _repeats(decoding: Decoding) -> bool:
    return quality.repeats_a_phrase(decoding.tokens) or quality.is_repetitive(decoding)


def _needs_splitting(
    chunk: Chunk, decoding: Decoding, options: SpeechOptions, *, repeats: bool
) -> bool:
    """In two halves a loop ends, real repeats are counted right, and skipped speech is heard."""
    if quality.is_not_speech(decoding):
        return False
    if not decoding.finished and options.max_new_tokens < _SMALLEST_SPLIT_LIMIT:
        return False
    if chunk.seconds < _LONG_CHUNK_SECONDS and not repeats:
        return False
    speech = chunk.speech()
    if not speech or speech[-1][1] - speech[0][0] < _SHORTEST_SPLIT_SECONDS:
        return False
    if chunk.seconds < _LONG_CHUNK_SECONDS:
        return len(speech) > 1
    sparse = quality.is_sparse(decoding, length(speech)) and not _leftover(chunk, decoding)
    return repeats or sparse or not decoding.finished


def _leftover(chunk: Chunk, decoding: Decoding) -> Chunk | None:
    """The speech after the last timestamp, where the model stopped before the chunk did."""
    ends = [passage.end for passage in decoding.passages if passage.end is not None]
    if not ends or ends[-1] < _LEAST_PROGRESS_SECONDS:
        return None
    if decoding.finished and decoding.passages[-1].end is None:
        return None  # the unclosed text covers it
    return _speech_after(chunk, ends[-1])


def _speech_after(chunk: Chunk, heard: float) -> Chunk | None:
    unheard = heard + _TIMESTAMP_SLACK_SECONDS
    if chunk.seconds - unheard < _LEAST_LEFTOVER_SECONDS:
        return None
    seconds = overlap((unheard, math.inf), chunk.speech())
    return chunk.between(heard) if seconds >= _LEAST_LEFTOVER_SECONDS else None


def _seeded(options: SpeechOptions, chunk: Chunk, attempt: int) -> SpeechOptions:
    """Each chunk draws from a stream of its own, whatever it is batched with."""
    return replace(options, seed=(options.seed + 8 * chunk.start + attempt) % 2**63)


def _retry_hotter(
    chunk: Chunk, first: Decoding, options: SpeechOptions
) -> Steps[tuple[Decoding, float]]:
    """The best decoding, and its temperature."""
    best, chosen = first, options.temperature
    hotter = (temperature for temperature in _TEMPERATURES if temperature > options.temperature)
    # A translation has many good wordings, so it is often unsure, and a sample is no better.
    when_unsure = 0 if options.translate else _RETRIES_WHEN_UNSURE
    for attempt, temperature in enumerate(hotter, 1):
        unsure = quality.is_unsure(best) and attempt <= when_unsure
        if quality.is_not_speech(best) or not (unsure or quality.is_loop(best, chunk.seconds)):
            break
        sampling = replace(options, temperature=temperature, beams=1)
        decoding = yield Decode(chunk, _seeded(sampling, chunk, attempt))
        if quality.is_better(decoding, best, chunk.seconds, chunk.speech_seconds()):
            best, chosen = decoding, temperature
    return best, chosen
