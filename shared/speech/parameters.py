"""The parameters that every speech endpoint takes, whatever its engine."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from shared import values
from shared.audio.cuts import FRAME_SECONDS, LONG_SILENCE, MARGIN, SPEECH, Cutting
from shared.errors import RequestError
from shared.options import Parameters
from shared.speakers.options import SpeakerOptions, read_speakers
from shared.speech.engine import SpeechOptions

Options = TypeVar("Options", bound=SpeechOptions)

AUTO = "auto"
LONGEST_LANGUAGE = 40

_ALIASES = {"français": "fr", "francais": "fr", "nb": "no", "iw": "he", "jv": "jw", "fil": "tl"}
_MOST_LANGUAGES, _MOST_KEYWORDS, _LONGEST_KEYWORDS = 100, 200, 2000
_LAST_TRACK = 63
# The commas and semicolons of any script, but not the comma in "1,000".
_BETWEEN_TERMS = re.compile(r"(?<!\d),|,(?!\d)|[;\n\r，、；،؛]")
_STRATEGY = "chunking_strategy"
_FRAME_MS = 1000 * FRAME_SECONDS


def language_code(name: str) -> str:
    """A code from "fr", "fr-CA", "French" or "<|fr|>". What is none of these comes back."""
    name = name.strip().lower().strip("<|>")
    code = re.split("[-_]", name)[0]
    if len(code) <= 3 or code in (*_ALIASES, AUTO):
        return _ALIASES.get(code, code)
    # This import takes a while, and most requests give a code.
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return str(TO_LANGUAGE_CODE.get(name, name))


def _read_keywords(parameters: Parameters) -> tuple[str, ...]:
    given = parameters.texts("keywords", _MOST_KEYWORDS, _LONGEST_KEYWORDS)
    given += (parameters.text("hotwords", "", _LONGEST_KEYWORDS),)
    terms = (" ".join(term.split()) for text in given for term in _BETWEEN_TERMS.split(text))
    return tuple(dict.fromkeys(filter(None, terms)))


def _with_languages(parameters: Parameters, options: Options, named: Any) -> Options:
    """`named` is the request's own `language`, as opposed to the endpoint's default."""
    given = parameters.texts("languages", _MOST_LANGUAGES, _MOST_LANGUAGES * LONGEST_LANGUAGE)
    listed = (language_code(name) for text in given for name in _BETWEEN_TERMS.split(text))
    codes = tuple(dict.fromkeys(filter(None, listed)))
    multilingual = parameters.flag("multilingual", None)
    if multilingual is None and len(codes) > 1:
        multilingual = True
    if not (codes or multilingual):
        if multilingual is None:
            return options
        return replace(options, language=options.assumed_language, multilingual=False)
    explicit = str(named or "").strip() and options.language
    if explicit and (multilingual or codes != (explicit,)):
        other = "languages" if codes else "multilingual"
        raise RequestError(f"Send language or {other}, not both", parameter=other)
    only = codes[0] if len(codes) == 1 else None
    return replace(
        options, language=only, expected_language=None, languages=codes, multilingual=multilingual
    )


def _read_cutting(parameters: Parameters) -> Cutting | None:
    given = parameters.raw(_STRATEGY, {"anyOf": [{"enum": [AUTO]}, {"type": "object"}]})
    if given is None:
        return None
    fields = given if isinstance(given, Mapping) else {"type": given}
    if values.to_choice(_STRATEGY, fields.get("type"), (AUTO, "server_vad")) == AUTO:
        return None

    def number(name: str, default: float, high: float) -> float:
        value = fields.get(name)
        return values.to_number(f"{_STRATEGY}.{name}", default if value is None else value, 0, high)

    padding = number("prefix_padding_ms", MARGIN * _FRAME_MS, 4000)
    silence = number("silence_duration_ms", LONG_SILENCE * _FRAME_MS, 30_000)
    threshold = min(max(number("threshold", SPEECH, 1), 0.001), 0.999)
    return Cutting(threshold, round(padding / _FRAME_MS), max(1, round(silence / _FRAME_MS)))


def _read_speakers(parameters: Parameters, diarized: bool) -> tuple[bool, SpeakerOptions | None]:
    """Whether each channel is a speaker, and otherwise what is asked of the speaker models."""
    separate = parameters.choice("channels", "mix", ("mix", "separate")) == "separate"
    speakers = read_speakers(parameters, diarized)
    if separate and speakers not in (None, SpeakerOptions()):
        raise RequestError(
            "With channels=separate each channel is a speaker, so leave out the number of "
            "speakers and the known speakers",
            parameter="channels",
        )
    return separate, None if separate else speakers


def read_speech_options(
    parameters: Parameters, options: Options, diarized: bool = False
) -> Options:
    """Add to what a handler's `read_options` gave. `diarized` is a format that needs speakers."""
    named = parameters.raw("language") if "language" in parameters.schemas else None
    parameters = parameters.unread()
    separate, speakers = _read_speakers(parameters, diarized)
    return replace(
        _with_languages(parameters, options, named),
        keywords=_read_keywords(parameters) or options.keywords,
        audio_track=parameters.integer("audio_track", options.audio_track, 0, _LAST_TRACK),
        separate_channels=separate,
        speakers=speakers,
        cutting=_read_cutting(parameters),
    )
