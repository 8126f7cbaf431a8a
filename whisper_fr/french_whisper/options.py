"""This endpoint's parameters and error objects, which follow the original handler's."""

from dataclasses import dataclass

from shared.audio.decode import EmptyAudioError
from shared.audio.inputs import Base64Error, FileTooLargeError, InputFormatError
from shared.options import Parameters
from shared.settings import env_flag, env_integer
from shared.speech.engine import SpeechOptions
from shared.speech.replies import read_timestamps
from shared.speech.whisper.parameters import Defaults, read_language, read_prompt

FILE_MEGABYTES = 25

_DECODER_POSITIONS = 448


@dataclass(frozen=True)
class FrenchSettings:
    fast: bool
    max_beams: int

    @classmethod
    def from_env(cls) -> "FrenchSettings":
        return cls(env_flag("FAST"), env_integer("MAX_BEAMS", 16, high=64))


def french_options(
    parameters: Parameters, settings: FrenchSettings, defaults: Defaults
) -> SpeechOptions:
    timestamps = read_timestamps(parameters)
    max_length = parameters.integer("max_length", 256, 1, _DECODER_POSITIONS)
    language, expected = read_language(parameters, defaults, "fr")
    usual_beams = min(6, settings.max_beams)
    beams = parameters.integer("num_beams", usual_beams, 1, settings.max_beams)
    if (
        defaults.reads_frames and beams == usual_beams
    ):  # which clients of the original may spell out
        beams = 1
    return SpeechOptions(
        language=language,
        expected_language=expected,
        prompt=read_prompt(parameters),
        temperature=parameters.number("temperature", 0.0, 0, 2),
        beams=beams,
        max_new_tokens=parameters.integer("max_new_tokens", max_length, 1, _DECODER_POSITIONS),
        length_penalty=parameters.number("length_penalty", 1.0, -10, 10),
        early_stopping=parameters.flag("early_stopping", True),
        repetition_penalty=parameters.number("repetition_penalty", 1.1, 0.1, 10),
        no_repeat_ngram_size=parameters.integer("no_repeat_ngram_size", 0, 0, _DECODER_POSITIONS),
        suppress_tokens=False,
        segment_times=timestamps == "segment",
        word_times=timestamps == "word",
        fast=parameters.flag("fast", settings.fast),
    )


def error_reply(error: Exception) -> dict[str, str]:
    """The original's four fixed messages stand alone, and any other gets its prefix."""
    fixed = Base64Error | InputFormatError | FileTooLargeError | EmptyAudioError
    return {"error": str(error) if isinstance(error, fixed) else f"Transcription error: {error}"}
