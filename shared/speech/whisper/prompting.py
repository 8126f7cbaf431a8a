"""From options to Whisper's token rules, and from its tokens back to a Decoding."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from shared.models.whisper.config import WhisperConfig
from shared.models.whisper.rules import TokenRules
from shared.speech.engine import Abilities, Decoding, Passage, SpeechOptions, TokenScore
from shared.speech.quality import loop_start
from shared.speech.whisper.tokens import SECONDS_A_TIMESTAMP, Vocabulary

LOOP_CHECK_EVERY = 8


def whisper_abilities(vocabulary: Vocabulary, chunks_in_flight: int, **own: Any) -> Abilities:
    """`own` are those that differ between engines."""
    return Abilities(
        chunks_in_flight,
        segment_times=True,
        word_times=True,
        translation=vocabulary.translates,
        languages=frozenset(vocabulary.languages),
        continuous=True,
        detection=bool(vocabulary.multilingual),
        keywords=True,
        token_scores=True,
        priority=True,
        **own,
    )


def token_rules(
    options: SpeechOptions, vocabulary: Vocabulary, config: WhisperConfig
) -> TokenRules:
    suppress = options.suppress_tokens
    return TokenRules(
        vocabulary.end,
        vocabulary.first_timestamp,
        config.suppressed if suppress else (),
        (vocabulary.space, vocabulary.end) if suppress else (),
        options.segment_times,
    )


def is_stuck(tokens: Sequence[int], options: SpeechOptions, vocabulary: Vocabulary) -> bool:
    """A loop is stopped early, since it would be retried anyway."""
    if not options.retries or len(tokens) % LOOP_CHECK_EVERY:
        return False
    return loop_start(list(filter(vocabulary.is_text, tokens))) is not None


def _passages(
    vocabulary: Vocabulary, tokens: Sequence[int], log_probabilities: Sequence[float], timed: bool
) -> tuple[Passage, ...]:
    """The text between timestamps. The last passage may have no end."""

    def seconds(place: int) -> float | None:
        if timed and 0 <= place < len(tokens):
            return (tokens[place] - vocabulary.first_timestamp) * SECONDS_A_TIMESTAMP
        return None

    def is_timestamp(place: int) -> bool:
        return timed and vocabulary.is_timestamp(tokens[place])

    passages = []
    for timestamps, run in itertools.groupby(range(len(tokens)), is_timestamp):
        places = list(run)
        kept = [place for place in places if vocabulary.is_text(tokens[place])]
        if kept and not timestamps:
            ids = tuple(tokens[place] for place in kept)
            mean = statistics.fmean(log_probabilities[place] for place in kept)
            times = seconds(places[0] - 1), seconds(places[-1] + 1)
            scores = tuple(
                TokenScore(vocabulary.piece(tokens[place]), log_probabilities[place])
                for place in kept
            )
            passages.append(Passage(vocabulary.decode(ids), ids, mean, *times, scores))
    return tuple(passages)


def build_decoding(
    vocabulary: Vocabulary,
    options: SpeechOptions,
    tokens: Sequence[int],
    log_probabilities: Sequence[float],
    language: str,
    no_speech_probability: float,
    language_probability: float,
) -> Decoding:
    """`log_probabilities` has one more than `tokens` if the model wrote end-of-text."""
    return Decoding(
        _passages(vocabulary, tokens, log_probabilities, options.segment_times),
        len(log_probabilities) > len(tokens),
        statistics.fmean(log_probabilities or [0.0]),
        no_speech_probability,
        language,
        language_probability,
    )
