"""Whisper's way from a chunk to its segments. It suits any model that generates text."""

from dataclasses import replace

from shared.audio.chunks import Chunk
from shared.speech.channels import Channel
from shared.speech.engine import Abilities, SpeechOptions
from shared.speech.family import Family, Outcome
from shared.speech.steps import Steps
from shared.speech.whisper.languages import (
    detect,
    likeliest,
    split_after_decoding,
    split_before_decoding,
    split_by_language,
)
from shared.speech.whisper.recovery import Recovery


def _transcribe(
    chunk: Chunk, channel: Channel, options: SpeechOptions, abilities: Abilities
) -> Steps[Outcome]:
    """A chunk's tasks. The first chunk that shows a language sets its channel's."""
    decode, parts = Recovery(abilities).decode_with_fallback, []
    follows = options.multilingual is None and options.language is None and abilities.detection
    if options.multilingual and options.language is None:
        parts = yield from split_by_language(chunk, options)
    elif channel.language is None and channel.sample:
        channel.language = likeliest((yield from detect(channel.sample, options)))
    if follows and abilities.span_detection:
        parts = yield from split_before_decoding(chunk, channel, options)
    if not parts:
        outcome = yield from decode(chunk, replace(options, language=channel.language))
        if follows and abilities.token_scores and not abilities.span_detection:
            parts = yield from split_after_decoding(chunk, outcome, channel, options)
        if not parts:
            channel.language = channel.language or outcome.language
            return outcome
    outcomes = yield [decode(part, replace(options, language=code)) for part, code in parts]
    return sum(outcomes, Outcome())


WHISPER = Family(30, _transcribe)
