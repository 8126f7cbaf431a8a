"""A session's configuration, and how `session.update` changes it."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from shared import values
from shared.audio.decode import HIGHEST_RATE, LOWEST_RATE
from shared.errors import RequestError
from shared.options import Parameters, as_object
from shared.speech.engine import SpeechOptions
from shared.speech.live.stream import G711_CODECS, G711_RATE, PCM, PCM_RATE, AudioFormat
from shared.speech.live.turns import TurnDetection
from shared.speech.parameters import read_speech_options
from shared.speech.pipeline import SpeechPipeline

INPUT = "session.audio.input"

_TRANSCRIPTION = ("model", "language", "languages", "prompt", "keywords")
_LOGPROBS = "item.input_audio_transcription.logprobs"
_LONGEST_MODEL = 200
# OpenAI's have no turn detection, so their clients commit each turn themselves.
_MODELS_WITHOUT_TURNS = ("gpt-live-transcribe", "gpt-realtime-whisper")
# `semantic_vad` gets a longer silence, in milliseconds by its `eagerness`, in place of a model.
_EAGERNESS = {"auto": 1000, "low": 2000, "medium": 1000, "high": 500}


@dataclass(frozen=True)
class SessionConfig:
    options: SpeechOptions
    parameters: Mapping[str, Any]  # what the options were read from
    format: AudioFormat = field(default_factory=AudioFormat)
    turn_detection: TurnDetection | None = field(default_factory=TurnDetection)

    def describe(self) -> dict[str, Any]:
        """The settings in `session.created` and `session.updated`."""
        given, options = Parameters({"parameters": self.parameters}), self.options
        transcription = {
            "model": given.text("model", None, _LONGEST_MODEL),
            "language": options.assumed_language,
            "languages": list(options.languages) or None,
            "prompt": options.prompt,
            "keywords": list(options.keywords),
        }
        # OpenAI's types allow no other rate, so a client that validates could not read one.
        rate = {"rate": PCM_RATE} if self.format == AudioFormat() else {}
        detection = self.turn_detection
        audio = {
            "format": {"type": self.format.type, **rate},
            "transcription": transcription,
            "turn_detection": detection and {"type": "server_vad", **asdict(detection)},
            "noise_reduction": None,
        }
        return {"audio": {"input": audio}, "include": [_LOGPROBS] if options.logprobs else None}


@dataclass(frozen=True)
class ConfigReader:
    read_options: Callable[[Parameters], SpeechOptions]  # the handler's
    pipeline: SpeechPipeline
    strict: bool = False

    def initial(self, parameters: Mapping[str, Any]) -> SessionConfig:
        """From the query string, which may hold the handler's own parameters."""
        given = {name: value for name, value in parameters.items() if name != "intent"}
        detection = None if given.get("model") in _MODELS_WITHOUT_TURNS else TurnDetection()
        return SessionConfig(self._options(given), given, turn_detection=detection)

    def updated(self, config: SessionConfig, session: Any) -> SessionConfig:
        """What is left out keeps its value. A refused update changes nothing."""
        if not isinstance(session, Mapping):
            raise values.refusal("session", "an object", session)
        values.to_choice("session.type", session.get("type", "transcription"), ["transcription"])
        if "include" in session:
            config = self._include(config, session["include"])
        audio = as_object("session.audio", session.get("audio"))
        given = as_object(INPUT, audio.get("input"))
        self._check_names(session, "type", "audio", "include", "id", "object")
        self._check_names(audio, "input")
        self._check_names(given, *_READERS)
        for name, read in _READERS.items():
            if name in given:
                path = f"{INPUT}.{name}"
                fields = None if given[name] is None else as_object(path, given[name])
                try:
                    config = read(self, config, fields)
                except RequestError as error:
                    error.parameter = f"{path}.{error.parameter}" if error.parameter else path
                    raise
        return config

    def _check_names(self, given: Mapping[str, Any], *known: str) -> None:
        unknown = {name: value for name, value in given.items() if name not in known}
        Parameters({"parameters": unknown}).finish(strict=self.strict)

    def _options(self, given: Mapping[str, Any], *, logprobs: bool = False) -> SpeechOptions:
        parameters, abilities = Parameters({"parameters": given}), self.pipeline.engine.abilities
        parameters.text("model", None, _LONGEST_MODEL)
        options = replace(
            read_speech_options(parameters, self.read_options(parameters)),
            # On a CPU, encoding the silence that pads a turn to 30 s would be most of the work.
            fast=parameters.flag("fast", not abilities.on_gpu),
            segment_times=abilities.segment_times,
            word_times=False,
            logprobs=logprobs,
        )
        parameters.finish(strict=self.strict)
        for name, asked in (
            ("speakers", options.speakers),
            ("channels", options.separate_channels),
            ("audio_track", options.audio_track),
            ("chunking_strategy", options.cutting),
        ):
            if asked:
                raise RequestError(f"{name} is for files, not live sessions", parameter=name)
        self.pipeline.check(options)
        return options

    def _include(self, config: SessionConfig, names: Any) -> SessionConfig:
        if names not in (None, [], [_LOGPROBS]):
            raise values.refusal("session.include", f'empty or ["{_LOGPROBS}"]', names)
        return replace(config, options=self._options(config.parameters, logprobs=bool(names)))

    def _transcription(self, config: SessionConfig, fields: Any) -> SessionConfig:
        fields = dict(fields or {})
        self._check_names(fields, *_TRANSCRIPTION)
        changes = {name: fields[name] for name in _TRANSCRIPTION if name in fields}
        if changes.get("language") or changes.get("languages"):
            changes = {"language": None, "languages": None} | changes  # each replaces the other
        given = {**config.parameters, **changes}
        options = self._options(given, logprobs=config.options.logprobs)
        model = given.get("model")
        if model in _MODELS_WITHOUT_TURNS and model != config.parameters.get("model"):
            config = replace(config, turn_detection=None)  # unless this update also asks for it
        return replace(config, options=options, parameters=given)

    def _format(self, config: SessionConfig, fields: Any) -> SessionConfig:
        given = Parameters({"parameters": fields})
        kind = given.choice("type", PCM, [PCM, *G711_CODECS])
        if kind == PCM:
            rate = given.integer("rate", PCM_RATE, LOWEST_RATE, HIGHEST_RATE)
        else:
            rate = given.integer("rate", G711_RATE, G711_RATE, G711_RATE)
        given.finish(strict=self.strict)
        return replace(config, format=AudioFormat(kind, rate))

    def _turn_detection(self, config: SessionConfig, fields: Any) -> SessionConfig:
        if fields is None:
            return replace(config, turn_detection=None)
        given, now = Parameters({"parameters": fields}), config.turn_detection or TurnDetection()
        if given.choice("type", None, ["server_vad", "semantic_vad"]) == "semantic_vad":
            eagerness = given.choice("eagerness", "auto", list(_EAGERNESS))
            now = replace(now, silence_duration_ms=_EAGERNESS[eagerness])
        detection = TurnDetection(
            given.number("threshold", now.threshold, 0, 1),
            given.integer("prefix_padding_ms", now.prefix_padding_ms, 0, 5000),
            given.integer("silence_duration_ms", now.silence_duration_ms, 0, 10_000),
        )
        for name in ("create_response", "interrupt_response"):
            given.flag(name, None)  # harmless, since there are no responses
        given.finish(strict=self.strict)
        return replace(config, turn_detection=detection)


_READERS = {
    "format": ConfigReader._format,
    "transcription": ConfigReader._transcription,
    "turn_detection": ConfigReader._turn_detection,
}
