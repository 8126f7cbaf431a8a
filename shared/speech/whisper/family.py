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
    may_hide_a_language,
    split_at_changes,
    split_by_language,
)
from shared.speech.whisper.recovery import Recovery


def _transcribe(
    chunk: Chunk, channel: Channel, options: SpeechOptions, abilities: Abilities
) -> Steps[Outcome]:
    """A chunk's tasks. The first chunk that shows a language sets its channel's."""
    recovery, first, parts = Recovery(abilities), None, []
    if options.multilingual and options.language is None:
        parts = yield from split_by_language(chunk, options)
    elif channel.language is None and channel.sample:
        channel.language = likeliest((yield from detect(channel.sample, options)))
    assumed = replace(options, language=channel.language)
    if options.multilingual is None and options.language is None and abilities.span_detection:
        if not abilities.keeps_encoding:
            # The check would encode the chunk again, so it waits for a sign that it is needed.
            first = yield recovery.first_task(chunk, assumed)
        if first is None or may_hide_a_language(first, chunk):
            parts = yield from split_at_changes(chunk, channel, options)
    if parts:
        steps = [
            recovery.decode_with_fallback(one, replace(options, language=code))
            for one, code in parts
        ]
        return sum((yield steps), Outcome())
    if first is None:
        assumed = replace(options, language=channel.language)  # another chunk may have changed it
    outcome = yield from recovery.decode_with_fallback(chunk, assumed, first)
    channel.language = channel.language or outcome.language
    return outcome


WHISPER = Family(30, _transcribe)
