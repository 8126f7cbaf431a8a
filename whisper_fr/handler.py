"""French transcription on Hugging Face Inference Endpoints."""

import gc
import os
import sys

# Not every container puts the repo on the path. In the checkout, shared/ is one level up.
_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = _HERE if os.path.isdir(os.path.join(_HERE, "shared")) else os.path.dirname(_HERE)
sys.path[:0] = [folder for folder in dict.fromkeys((_HERE, _ROOT)) if folder not in sys.path]
if __name__ == "__main__":
    gc.disable()  # until the model loads, since collecting would slow the imports by a third

from typing import Any

from french_whisper.options import FILE_MEGABYTES, FrenchSettings, error_reply, french_options
from loguru import logger

from shared.audio.inputs import AudioLimits, is_clip_list
from shared.errors import RequestError
from shared.finetunes.preparing import loadable
from shared.logs import configure_logging
from shared.options import Parameters
from shared.runtime.footprint import report_memory
from shared.settings import Settings
from shared.speech.engine import SpeechOptions
from shared.speech.frames.engine import FrameEngine
from shared.speech.frames.family import FRAMES
from shared.speech.parameters import read_speech_options
from shared.speech.pipeline import SpeechPipeline
from shared.speech.replies import read_timestamps, render_reply
from shared.speech.whisper.engine import WhisperEngine
from shared.speech.whisper.parameters import Defaults


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        configure_logging()
        self._settings = Settings.from_env()
        self._french = FrenchSettings.from_env()
        limits, folder = AudioLimits.from_env(FILE_MEGABYTES), loadable(path, "whisper")
        self._defaults = Defaults.read(folder)
        if self._defaults.reads_frames:
            self.pipeline = SpeechPipeline(FrameEngine(folder, self._settings), limits, FRAMES)
        else:
            engine = WhisperEngine(folder, self._settings, self.read_options(Parameters({})))
            self.pipeline = SpeechPipeline(engine, limits)
        report_memory(__file__)

    @property
    def alive(self) -> bool:
        return self.pipeline.engine.alive

    def read_options(self, parameters: Parameters) -> SpeechOptions:
        return french_options(parameters, self._french, self._defaults)

    def read_parameters(self, parameters: Parameters) -> SpeechOptions:
        return read_speech_options(parameters, self.read_options(parameters))

    def __call__(self, data: dict[str, Any]) -> Any:
        try:
            return self._reply(data)
        except Exception as error:
            if self._settings.raise_errors:
                raise
            if not isinstance(error, RequestError):
                logger.exception("Transcription failed")
            return error_reply(error)

    def _reply(self, data: dict[str, Any]) -> Any:
        parameters = Parameters(data)
        options, timestamps = self.read_parameters(parameters), read_timestamps(parameters)
        parameters.finish(strict=self._settings.strict_parameters)
        inputs = data.get("inputs")
        transcripts = self.pipeline.start(inputs, options).result()
        replies = [
            {"transcription": one.text, **render_reply(one, timestamps, options)}
            for one in transcripts
        ]
        return replies if is_clip_list(inputs) else replies[0]


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__)
