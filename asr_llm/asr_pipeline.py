"""The shared speech pipeline, on a tiny-audio model."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asr_modeling import ASRModel
from loguru import logger
from speech_llm.generation import ClipRequest
from speech_llm.options import ASROptions
from speech_llm.text import normalizer

from shared.audio.inputs import AudioLimits, is_clip_list
from shared.generation.engine import Engine
from shared.options import Parameters
from shared.settings import Settings
from shared.speech.engine import Abilities, Decode, SpeechOptions, Task
from shared.speech.generating import GeneratingEngine, warm_up_chunk
from shared.speech.parameters import read_speech_options
from shared.speech.pipeline import SpeechPipeline
from shared.speech.replies import render_reply


def _warm_up(model: ASRModel) -> Engine:
    count = model.config.inference_warmup_tokens
    options = replace(
        model.read_options(Parameters({})), max_new_tokens=count, min_new_tokens=count
    )
    model.engine.warm_up(model.language_model.request(Decode(warm_up_chunk(), options)))
    logger.info(
        "The {} model is ready on {} with {} threads. Encoder: {}. Language model: {}",
        *(model.config.layout, model.runtime.device, model.runtime.threads),
        *(model.runtime.precision, model.language_model.description),
    )
    return model.engine


class ASREngine(GeneratingEngine):
    """A `SpeechEngine`. `load` is called on the model's thread."""

    def __init__(self, load: Callable[[], ASRModel]) -> None:
        def start() -> Engine:
            self.model = load()
            return _warm_up(self.model)

        super().__init__(start)
        self.read_options = self.model.read_options
        self.abilities = Abilities(
            self.chunks_in_flight,
            beams=True,
            continuous=True,
            priority=True,
            on_gpu=self.model.runtime.on_gpu,
            in_order=self.in_order,
        )
        if self.read_options(Parameters({})).normalize:
            normalizer()  # so that no request waits for its tables

    def _request(self, task: Task) -> ClipRequest:
        return self.model.language_model.request(task)

    def rewrite_text(self, text: str, options: SpeechOptions) -> str:
        """The pipeline calls this on the request's thread, so other requests do not wait."""
        assert isinstance(options, ASROptions)
        return normalizer()(text) if options.normalize else text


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
