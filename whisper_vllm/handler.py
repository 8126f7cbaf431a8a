"""OpenAI-compatible transcription with Whisper, on vLLM or on the torch engine."""

import gc
import os
import sys

# Not every container puts the repo on the path. In the checkout, shared/ is one level up.
_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = _HERE if os.path.isdir(os.path.join(_HERE, "shared")) else os.path.dirname(_HERE)
sys.path[:0] = [folder for folder in dict.fromkeys((_HERE, _ROOT)) if folder not in sys.path]
if __name__ == "__main__":
    gc.disable()  # until the model loads, since collecting would slow the imports by a third

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from shared.audio.inputs import AudioLimits, is_clip_list
from shared.errors import RequestError, StartupError
from shared.finetunes.preparing import loadable
from shared.logs import configure_logging
from shared.options import Parameters
from shared.runtime.footprint import report_memory
from shared.settings import Settings, env_choice, env_flag
from shared.speech.engine import SpeechEngine, SpeechOptions
from shared.speech.formats import Format, read_format, render
from shared.speech.frames.engine import FrameEngine
from shared.speech.frames.family import FRAMES
from shared.speech.pipeline import SpeechPipeline
from shared.speech.replies import Timestamps, read_timestamps, render_reply
from shared.speech.whisper.engine import WhisperEngine
from shared.speech.whisper.parameters import Defaults, read_language, read_prompt


def _start_engine(folder: Path, settings: Settings, default: SpeechOptions) -> SpeechEngine:
    name = env_choice("ENGINE", "auto", ("auto", "vllm", "torch"))
    installed = importlib.util.find_spec("vllm") is not None
    if name == "auto":
        gpu = settings.device != "cpu" and torch.cuda.is_available()
        name = "vllm" if installed and gpu else "torch"
        facts = f"vLLM is {'' if installed else 'not '}installed, with {'a' if gpu else 'no'} GPU"
        logger.info("ENGINE=auto takes the {} engine: {}", name, facts)
    if name == "torch":
        return WhisperEngine(folder, settings, default)
    if not installed:
        raise StartupError("ENGINE=vllm, but vLLM is not installed: see requirements-vllm.txt")
    from vllm_whisper.engine import VllmEngine

    return VllmEngine(folder, settings, default)


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        configure_logging()
        self._settings = Settings.from_env()
        self._retries = env_flag("RETRIES", True)
        limits, folder = AudioLimits.from_env(), loadable(path, "whisper")
        self._defaults = Defaults.read(folder)
        if self._defaults.reads_frames:  # which vLLM does not serve, so ENGINE has no say
            self.pipeline = SpeechPipeline(FrameEngine(folder, self._settings), limits, FRAMES)
        else:
            engine = _start_engine(folder, self._settings, self.read_options(Parameters({})))
            self.pipeline = SpeechPipeline(engine, limits)
        report_memory(__file__)

    @property
    def alive(self) -> bool:
        return self.pipeline.engine.alive

    def read_options(self, parameters: Parameters) -> SpeechOptions:
        usual = "translate" if self._defaults.translate else "transcribe"
        task = parameters.choice("task", usual, ("transcribe", "translate"))
        return SpeechOptions(
            language=read_language(parameters, self._defaults)[0],
            translate=task == "translate",
            prompt=read_prompt(parameters),
            temperature=parameters.number("temperature", 0.0, 0, 2),
            segment_times=True,
            retries=self._retries,
        )

    def read_parameters(self, parameters: Parameters) -> tuple[SpeechOptions, Format, Timestamps]:
        timestamps, abilities = read_timestamps(parameters), self.pipeline.engine.abilities
        format, options = read_format(parameters, self.read_options(parameters), abilities)
        word_times = options.word_times or timestamps == "word"
        return replace(options, word_times=word_times), format, timestamps

    def __call__(self, data: dict[str, Any]) -> Any:
        parameters = Parameters(data)
        options, format, timestamps = self.read_parameters(parameters)
        parameters.finish(strict=self._settings.strict_parameters)
        if (inputs := data.get("inputs")) is None:
            raise RequestError("Missing 'inputs' in request data", parameter="inputs")
        replies = []
        for transcript in self.pipeline.start(inputs, options).result():
            replies.append(render(transcript, format, options))
            if format.kind == "json":
                replies[-1] |= render_reply(transcript, timestamps, options)
        return replies if is_clip_list(inputs) else replies[0]


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__, container_serves=True)
