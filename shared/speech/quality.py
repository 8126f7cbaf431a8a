"""Tell from a decoding alone that something went wrong."""

import zlib
from collections.abc import Sequence

from shared.speech.engine import Decoding

# OpenAI's thresholds for Whisper.
_MOST_COMPRESSION = 2.4
_LEAST_LOG_PROBABILITY = -1.0
_MOST_NO_SPEECH = 0.6

_LEAST_PATCH_LOG_PROBABILITY = -1.5  # lower, since what was skipped is hard to make out

# Speech runs at 10 to 25 bytes of UTF-8 a second in most scripts.
_FEWEST_BYTES_A_SECOND = 7
_AMPLE_BYTES_A_SECOND = 14
_MOST_BYTES_A_SECOND = 30

_SHORTEST_PHRASE = 4  # tokens
_LOOP_REPEATS = 6
_LOOP_TOKENS = 32
_LONGEST_PERIOD = 40


def compression_ratio(text: str) -> float:
    content = text.encode()
    return len(content) / len(zlib.compress(content))


def loop_start(tokens: Sequence[int]) -> int | None:
    """Where the tokens begin to repeat one phrase to their end, counting from its second time."""
    count = len(tokens)
    for period in range(1, min(_LONGEST_PERIOD, count // _LOOP_REPEATS) + 1):
        start = count
        while start > period and tokens[start - 1] == tokens[start - 1 - period]:
            start -= 1
        if count - start + period >= max(_LOOP_TOKENS, _LOOP_REPEATS * period):
            return start
    return None


def repeats_a_phrase(tokens: Sequence[int]) -> bool:
    """Whether a phrase comes twice running. A model loses count of such repeats."""
    for period in range(_SHORTEST_PHRASE, min(_LONGEST_PERIOD, len(tokens) // 2) + 1):
        same = bytes(a == b for a, b in zip(tokens, tokens[period:], strict=False))
        if b"\x01" * (period - 1) in same:  # the last may be another mark
            return True
    return False


def is_repetitive(decoding: Decoding) -> bool:
    """True of a loop, but also of a sentence that really was said three times."""
    return compression_ratio(decoding.text) > _MOST_COMPRESSION


def is_loop(decoding: Decoding, seconds: float) -> bool:
    """Repetitive, and either endless or more than could have been said in the time."""
    too_much = len(decoding.text.encode()) > _MOST_BYTES_A_SECOND * seconds
    if decoding.finished:
        return too_much and is_repetitive(decoding)
    return is_repetitive(decoding) or loop_start(decoding.tokens) is not None


def is_sparse(decoding: Decoding, speech_seconds: float) -> bool:
    """Too little text for this much speech: the model skipped some."""
    return len(decoding.text.encode()) < _FEWEST_BYTES_A_SECOND * speech_seconds


def is_ample(decoding: Decoding, speech_seconds: float) -> bool:
    return len(decoding.text.encode()) >= _AMPLE_BYTES_A_SECOND * speech_seconds


def is_unsure(decoding: Decoding) -> bool:
    return decoding.mean_log_probability < _LEAST_LOG_PROBABILITY


def is_not_speech(decoding: Decoding) -> bool:
    return decoding.no_speech_probability > _MOST_NO_SPEECH and is_unsure(decoding)


def is_surely_speech(mean_log_probability: float, no_speech_probability: float) -> bool:
    return (
        mean_log_probability >= _LEAST_PATCH_LOG_PROBABILITY
        and no_speech_probability <= _MOST_NO_SPEECH
    )
