"""From a chunk to its segments, where each token comes with its own times."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from shared.audio.chunks import Chunk
from shared.audio.cuts import FRAME_SECONDS, Cutting
from shared.speech.channels import Channel
from shared.speech.engine import Abilities, Decoding, Passage, SpeechOptions, Word
from shared.speech.family import Family, Outcome
from shared.speech.frames.model import LONGEST_SECONDS
from shared.speech.frames.recovery import hear
from shared.speech.phrases import ends_sentence
from shared.speech.segments import build_segments
from shared.speech.steps import Steps

_SEGMENT_PAUSE_SECONDS = 1.0
# These models cost no more in short chunks, and err less with one voice in each. Very short ones
# would not show their language.
_CUTTING = Cutting(silence=round(0.8 / FRAME_SECONDS), shortest=round(3 / FRAME_SECONDS))


def _sentences(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """A pause ends one too, since some models write no punctuation."""
    first = 0
    for end, (word, after) in enumerate(itertools.zip_longest(words, words[1:]), 1):
        pauses = after is None or after.start - word.end >= _SEGMENT_PAUSE_SECONDS
        if pauses or ends_sentence(word.text.strip()):
            yield words[first:end]
            first = end


def _passage(words: Sequence[Word]) -> Passage:
    scores = tuple(score for word in words for score in word.scores)
    return Passage(
        "".join(word.text for word in words),
        tuple(token for word in words for token in word.tokens),
        statistics.fmean(score.log_probability for score in scores),
        scores=scores,
    )


def _transcribe(
    chunk: Chunk, channel: Channel, options: SpeechOptions, abilities: Abilities
) -> Steps[Outcome]:
    sentences = [*_sentences((yield from hear(chunk, options)))]
    decoding = Decoding(tuple(map(_passage, sentences)), True, language=options.language)
    span = 0.0, chunk.seconds
    segments = build_segments(decoding, sentences, chunk.offset, span, 0.0, chunk.speech())
    return Outcome(segments, language=options.language)


FRAMES = Family(LONGEST_SECONDS, _transcribe, _CUTTING)
