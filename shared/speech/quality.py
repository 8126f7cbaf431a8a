"""Tell from a decoding alone that something went wrong."""

import unicodedata
import zlib
from collections.abc import Sequence

from shared.speech.engine import Decoding

# OpenAI's thresholds for Whisper.
_MOST_COMPRESSION = 2.4
_LEAST_LOG_PROBABILITY = -1.0
_MOST_NO_SPEECH = 0.6

_GIBBERISH_LOG_PROBABILITY = -1.5  # hard speech is above this, and invented words are below

# Speech runs at 10 to 25 letters a second, as `spoken_length` counts them.
_FEWEST_LETTERS_A_SECOND = 7
_AMPLE_LETTERS_A_SECOND = 14
_MOST_LETTERS_A_SECOND = 30
# Scripts in which one character is a whole syllable, by how its Unicode name begins.
_SYLLABLE_LETTERS = {"CJK": 3, "HANGUL": 3, "HIRAGANA": 2, "KATAKANA": 2, "ETHIOPIC": 2}

_SHORTEST_PHRASE = 4  # tokens
_LOOP_REPEATS = 6
_LOOP_TOKENS = 32
_LONGEST_PERIOD = 40


def spoken_length(text: str) -> int:
    """About how many Latin letters and spaces take as long to say, whatever the script."""
    if text.isascii():
        return len(text)
    scripts = (unicodedata.name(letter, "").partition(" ")[0] for letter in text)
    return sum(_SYLLABLE_LETTERS.get(script, 1) for script in scripts)


def compression_ratio(content: bytes) -> float:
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
    # One byte for each character. In UTF-8, ordinary Thai or Hindi compresses as well as a loop.
    codes: dict[str, int] = {}
    content = bytes(codes.setdefault(letter, len(codes)) % 256 for letter in decoding.text)
    return compression_ratio(content) > _MOST_COMPRESSION


def is_loop(decoding: Decoding, seconds: float) -> bool:
    """Repetitive, and either endless or more than could have been said in the time."""
    too_much = spoken_length(decoding.text) > _MOST_LETTERS_A_SECOND * seconds
    if decoding.finished:
        return too_much and is_repetitive(decoding)
    return is_repetitive(decoding) or loop_start(decoding.tokens) is not None


def is_sparse(decoding: Decoding, speech_seconds: float) -> bool:
    """Too little text for this much speech: the model skipped some."""
    return spoken_length(decoding.text) < _FEWEST_LETTERS_A_SECOND * speech_seconds


def is_ample(decoding: Decoding, speech_seconds: float) -> bool:
    return spoken_length(decoding.text) >= _AMPLE_LETTERS_A_SECOND * speech_seconds


def is_unsure(decoding: Decoding) -> bool:
    return decoding.mean_log_probability < _LEAST_LOG_PROBABILITY


def is_better(retry: Decoding, best: Decoding, seconds: float, speech_seconds: float) -> bool:
    """A loop is very likely, and so is a decoding that stops early, so likelihood is not all."""
    if is_loop(retry, seconds):
        return False
    if is_loop(best, seconds):
        least = min(_GIBBERISH_LOG_PROBABILITY, best.mean_log_probability)
        return retry.mean_log_probability >= least
    if is_sparse(retry, speech_seconds) and not is_sparse(best, speech_seconds):
        return False
    return retry.mean_log_probability > best.mean_log_probability


def is_not_speech(decoding: Decoding) -> bool:
    return decoding.no_speech_probability > _MOST_NO_SPEECH and is_unsure(decoding)


def is_surely_speech(mean_log_probability: float, no_speech_probability: float) -> bool:
    return (
        mean_log_probability >= _GIBBERISH_LOG_PROBABILITY
        and no_speech_probability <= _MOST_NO_SPEECH
    )
