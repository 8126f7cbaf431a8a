"""The shared speech pipeline, on a tiny-audio model."""

import os
from typing import Any

from asr_modeling import ASRModel
from speech_llm.engine import ASREngine

from shared.audio.inputs import AudioLimits, is_clip_list
from shared.options import Parameters
from shared.settings import Settings
from shared.speech.engine import SpeechOptions
from shared.speech.parameters import read_speech_options
from shared.speech.pipeline import SpeechPipeline
from shared.speech.replies import render_reply


class ASRPipeline(SpeechPipeline):
    """From a folder, a Hub id or a loaded model, which no other thread may then use."""

    engine: ASREngine

    def __init__(
        self, model: ASRModel | str | os.PathLike[str], settings: Settings | None = None
    ) -> None:
        chosen = settings or Settings.from_env()
        limits = AudioLimits.from_env()

        def load() -> ASRModel:
            return model if isinstance(model, ASRModel) else ASRModel.from_pretrained(model, chosen)

        super().__init__(ASREngine(load), limits)
        self._strict = chosen.strict_parameters

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        """`{"text": ...}`, or a list of them for a list of clips."""
        return self.answer(inputs, Parameters({"parameters": parameters}))

    def read_parameters(self, parameters: Parameters) -> SpeechOptions:
        return read_speech_options(parameters, self.engine.read_options(parameters))

    def answer(self, inputs: Any, parameters: Parameters) -> Any:
        options = self.read_parameters(parameters)
        parameters.finish(strict=self._strict)
        transcripts = self.start(inputs, options).result()
        timed = options.segment_times
        replies = [render_reply(one, "segment" if timed else None, options) for one in transcripts]
        return replies if is_clip_list(inputs) else replies[0]
