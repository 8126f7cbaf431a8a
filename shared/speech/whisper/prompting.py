"""From options to Whisper's token rules, and from its tokens back to a Decoding."""

import statistics
from collections.abc import Sequence

from shared.models.whisper.config import WhisperConfig
from shared.models.whisper.rules import TokenRules
from shared.speech.engine import Abilities, Decoding, SpeechOptions
from shared.speech.quality import loop_start
from shared.speech.whisper.tokens import Vocabulary

LOOP_CHECK_EVERY = 8


def whisper_abilities(vocabulary: Vocabulary, chunks_in_flight: int, *, beams: bool) -> Abilities:
    return Abilities(
        chunks_in_flight,
        beams=beams,
        segment_times=True,
        word_times=True,
        translation=bool(vocabulary.multilingual),
        languages=frozenset(vocabulary.languages),
        continuous=True,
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
    return loop_start([token for token in tokens if token < vocabulary.end]) is not None


def build_decoding(
    vocabulary: Vocabulary,
    options: SpeechOptions,
    tokens: Sequence[int],
    log_probabilities: Sequence[float],
    language: str,
    no_speech_probability: float,
) -> Decoding:
    """`log_probabilities` has one more than `tokens` if the model wrote end-of-text."""
    return Decoding(
        vocabulary.passages(tokens, log_probabilities, options.segment_times),
        len(log_probabilities) > len(tokens),
        statistics.fmean(log_probabilities or [0.0]),
        no_speech_probability,
        language,
    )
