"""A chunk's words, with those that the model skipped.

After a change of voice a transducer may write nothing for a whole sentence, which it hears alone.
"""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shared.audio.chunks import Chunk
from shared.speech.engine import UNSPACED_LETTERS, Decode, Decoding, Passage, SpeechOptions, Word
from shared.speech.segments import Span, join_spans, overlap
from shared.speech.steps import Steps
from shared.speech.words import split_words

_UNSPACED = re.compile(f"[{UNSPACED_LETTERS}]")
_RETRIES = 2
_HOLE_SECONDS = 0.6  # of speech between two words
_TAIL_SECONDS = 0.2  # the voice detector hears a word end this much later
_PAUSE_SECONDS = 0.25  # at which a chunk is cut for another try
_SHORTEST_PART_SECONDS = 0.3
_LEAST_PROBABILITY = 0.7  # of new words. Laughter and music leave holes too


def _words(passage: Passage) -> Iterator[Word]:
    def text(places: Sequence[int]) -> str:
        return b"".join(passage.scores[place].piece for place in places).decode(errors="replace")

    places = range(len(passage.scores))
    for word, first, end in split_words(places, text, not _UNSPACED.search(text(places))):
        own = slice(word.tokens[0], word.tokens[-1] + 1)
        times = passage.scores[first].times[0], passage.scores[end - 1].times[1]
        yield Word(word.text, *times, passage.tokens[own], passage.scores[own])


def _parts_with_holes(chunk: Chunk, words: Sequence[Word]) -> list[Span]:
    """Each runs from pause to pause. Where there is no pause, it is the hole itself."""
    speech = chunk.speech()
    ends = [0.0, *(word.end + _TAIL_SECONDS for word in words)]
    between = zip(ends, [*(word.start for word in words), chunk.seconds], strict=True)
    holes = [span for span in between if overlap(span, speech) >= _HOLE_SECONDS]
    pauses = itertools.pairwise(join_spans(speech, _PAUSE_SECONDS))
    cuts = [(end + start) / 2 for (_, end), (start, _) in pauses]
    if not (holes and cuts):
        return [(max(0.0, start - _TAIL_SECONDS), end) for start, end in holes if words]
    unheard = [(max(a, c), min(b, d)) for a, b in holes for c, d in speech if a < d and c < b]
    parts = itertools.pairwise([0.0, *cuts, chunk.seconds])
    return [part for part in parts if overlap(part, unheard) >= _SHORTEST_PART_SECONDS]


def _says_more(new: Sequence[Word], old: Sequence[Word]) -> bool:
    longer = sum(len(word.text) for word in new) > sum(len(word.text) for word in old)
    return longer and statistics.fmean(w.probability or 0 for w in new) >= _LEAST_PROBABILITY


def hear(chunk: Chunk, options: SpeechOptions, retries: int = _RETRIES) -> Steps[list[Word]]:
    """Times count from the chunk's start."""
    decoding: Decoding = yield Decode(chunk, options)
    words = [word for passage in decoding.passages for word in _words(passage)]
    spans = _parts_with_holes(chunk, words) if options.retries and retries else []
    parts = [chunk.between(*span) for span in spans]
    heard = yield [hear(part, options, retries - 1) for part in parts]
    for part, (start, end), new in zip(parts, spans, heard, strict=True):
        before = [word for word in words if word.start + word.end < 2 * start]
        after = [word for word in words if word.start + word.end >= 2 * end]
        if _says_more(new, words[len(before) : len(words) - len(after)]):
            shift = part.offset - chunk.offset
            moved = (replace(word, start=word.start + shift, end=word.end + shift) for word in new)
            words = [*before, *moved, *after]
    return words
