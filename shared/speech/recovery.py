"""Get one chunk's whole text: retry a loop, split what was skipped, resume what was left."""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

from shared.audio.chunks import Chunk, Chunker
from shared.speech import quality
from shared.speech.engine import Align, Decode, Decoding, SpeechOptions, Task
from shared.speech.segments import Segment, build_segments, fit_to_speech, join_spans

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_RETRIES_WHEN_UNSURE = 2  # hotter samples than these are almost never the likelier
_SHORTEST_SPLIT_SECONDS = 8.0
_SMALLEST_SPLIT_LIMIT = 100  # a lower token limit was meant to cut the text short
_LEAST_LEFTOVER_SECONDS = 0.7
_TIMESTAMP_SLACK_SECONDS = 0.3
_LEAST_PROGRESS_SECONDS = 1.0


@dataclass
class Outcome:
    segments: list[Segment] = field(default_factory=list)
    truncated: bool = False
    language: str | None = None

    def __add__(self, later: "Outcome") -> "Outcome":
        truncated = self.truncated or later.truncated
        return Outcome(self.segments + later.segments, truncated, self.language or later.language)


# Yields each task that it needs, and is sent the task's result.
Steps = Generator[Task, Any, Outcome]


def settle(chunk: Chunk, options: SpeechOptions, chunker: Chunker) -> Steps:
    decoding: Decoding = yield Decode(chunk, _seeded(options, chunk, 0))
    options = replace(options, language=options.language or decoding.language)
    temperature = options.temperature
    if options.retries:
        if _needs_splitting(chunk, decoding, options, chunker):
            first, second = chunker.halves(chunk)
            outcome = yield from settle(first, options, chunker)
            return outcome + (yield from settle(second, options, chunker))
        decoding, temperature = yield from _retry_hotter(chunk, decoding, options)
    if quality.is_not_speech(decoding):
        return Outcome()

    rest = _leftover(chunk, decoding, chunker)
    if rest is not None:
        closed = tuple(passage for passage in decoding.passages if passage.end is not None)
        decoding = replace(decoding, passages=closed, finished=True)
    words = None
    if options.word_times and decoding.text.strip():
        speech = join_spans(chunker.speech(chunk))
        aligned = yield Align(chunk, options, decoding)
        words = [[fit_to_speech(word, speech) for word in passage] for passage in aligned]
    end = chunk.offset + chunk.seconds if rest is None else rest.offset
    segments = build_segments(decoding, words, (chunk.offset, end), temperature)
    outcome = Outcome(segments, not decoding.finished, decoding.language)
    return outcome if rest is None else outcome + (yield from settle(rest, options, chunker))


def _seeded(options: SpeechOptions, chunk: Chunk, attempt: int) -> SpeechOptions:
    """Each chunk draws from a stream of its own, whatever it is batched with."""
    return replace(options, seed=(options.seed + 8 * chunk.start + attempt) % 2**63)


def _needs_splitting(
    chunk: Chunk, decoding: Decoding, options: SpeechOptions, chunker: Chunker
) -> bool:
    """In two halves a real repeat survives, a loop ends, and skipped speech is heard."""
    if chunk.seconds < _SHORTEST_SPLIT_SECONDS or quality.is_not_speech(decoding):
        return False
    if decoding.finished and not quality.is_repetitive(decoding):
        # Nearly always the text is ample even for the whole chunk, with no need to listen again.
        if not quality.is_sparse(decoding, chunk.seconds):
            return False
        if _leftover(chunk, decoding, chunker) is not None:
            return False
    elif not decoding.finished and options.max_new_tokens < _SMALLEST_SPLIT_LIMIT:
        return False
    speech = chunker.speech(chunk)
    if not speech or speech[-1][1] - speech[0][0] < _SHORTEST_SPLIT_SECONDS / 2:
        return False
    sparse = quality.is_sparse(decoding, sum(end - start for start, end in speech))
    return sparse or not decoding.finished or quality.is_repetitive(decoding)


def _retry_hotter(
    chunk: Chunk, first: Decoding, options: SpeechOptions
) -> Generator[Task, Any, tuple[Decoding, float]]:
    """The likeliest decoding that is no loop, and its temperature."""

    def merit(decoding: Decoding) -> tuple[bool, float]:
        return not quality.is_loop(decoding, chunk.seconds), decoding.mean_log_probability

    best, chosen = first, options.temperature
    hotter = (temperature for temperature in _TEMPERATURES if temperature > options.temperature)
    for attempt, temperature in enumerate(hotter, 1):
        unsure = quality.is_unsure(best) and attempt <= _RETRIES_WHEN_UNSURE
        if quality.is_not_speech(best) or not (unsure or quality.is_loop(best, chunk.seconds)):
            break
        sampling = replace(options, temperature=temperature, beams=1)
        decoding = yield Decode(chunk, _seeded(sampling, chunk, attempt))
        if merit(decoding) > merit(best):
            best, chosen = decoding, temperature
    return best, chosen


def _leftover(chunk: Chunk, decoding: Decoding, chunker: Chunker) -> Chunk | None:
    """The speech after the last timestamp, where the model stopped before the chunk did."""
    ends = [passage.end for passage in decoding.passages if passage.end is not None]
    if not ends or ends[-1] < _LEAST_PROGRESS_SECONDS:
        return None
    if decoding.finished and decoding.passages[-1].end is None:
        return None  # the unclosed text covers it
    unheard = ends[-1] + _TIMESTAMP_SLACK_SECONDS
    if chunk.seconds - unheard < _LEAST_LEFTOVER_SECONDS:
        return None
    seconds = sum(max(0.0, end - max(start, unheard)) for start, end in chunker.speech(chunk))
    return chunker.rest(chunk, ends[-1]) if seconds >= _LEAST_LEFTOVER_SECONDS else None
