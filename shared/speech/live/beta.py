"""The session object of the Realtime API's beta, which is flat. Its other events are the same."""

from collections.abc import Mapping
from typing import Any

from shared import values
from shared.errors import RequestError
from shared.speech.live.config import INPUT, ConfigReader, SessionConfig

_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
# Each field of a beta session, and its name under session.audio.input.
_FIELDS = {
    "input_audio_format": "format",
    "input_audio_transcription": "transcription",
    "input_audio_noise_reduction": "noise_reduction",
    "turn_detection": "turn_detection",
}


def is_beta(session: Any) -> bool:
    return (
        isinstance(session, Mapping)
        and "audio" not in session
        and any(map(session.__contains__, _FIELDS))
    )


def updated(reader: ConfigReader, config: SessionConfig, session: Any) -> SessionConfig:
    if not isinstance(session, Mapping):
        raise values.refusal("session", "an object", session)
    given = {ours: session[theirs] for theirs, ours in _FIELDS.items() if theirs in session}
    if (name := given.pop("format", None)) is not None:
        name = values.to_choice("session.input_audio_format", name, list(_FORMATS))
        given["format"] = {"type": _FORMATS[name]}
    rest = {name: value for name, value in session.items() if name not in _FIELDS}
    try:
        return reader.updated(config, rest | {"audio": {"input": given}})
    except RequestError as error:
        for theirs, ours in _FIELDS.items():
            path = error.parameter and error.parameter.replace(
                f"{INPUT}.{ours}", f"session.{theirs}"
            )
            error.parameter = path
        raise


def describe(config: SessionConfig) -> dict[str, Any]:
    described = config.describe()
    session = {theirs: described["audio"]["input"][ours] for theirs, ours in _FIELDS.items()}
    name = next(theirs for theirs, ours in _FORMATS.items() if ours == config.format.type)
    return session | {"input_audio_format": name, "include": described["include"]}
