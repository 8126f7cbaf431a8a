"""Parakeet and wav2vec2 behind the speech pipeline's protocol."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

from loguru import logger

from shared.errors import RequestError
from shared.runtime.device import choose_runtime
from shared.runtime.worker import Worker, run_now
from shared.settings import Settings
from shared.speech.engine import Abilities, Decode, Decoding, SpeechOptions, Task
from shared.speech.frames.model import FrameModel
from shared.speech.generating import warm_up_chunk
from shared.stats import EngineStats

_GPU_CHUNKS_IN_FLIGHT, _CPU_CHUNKS_IN_FLIGHT = 128, 8


def _load(folder: Path, settings: Settings) -> FrameModel:
    model = FrameModel(folder, choose_runtime(settings).for_encoders)
    run_now(model, [Decode(warm_up_chunk(), SpeechOptions())])
    where = model.runtime.device, model.runtime.threads, model.runtime.precision
    logger.info("The {} model is ready on {} with {} threads, in {}", model.kind, *where)
    return model


class FrameEngine:
    """A Decoding of its has one passage, whose scores hold each token's text and times."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._worker: Worker[Decode, Decoding] = Worker(lambda: _load(folder, settings))
        self.model = model = cast(FrameModel, self._worker.model)
        self.abilities = Abilities(
            _GPU_CHUNKS_IN_FLIGHT if model.runtime.host_bound else _CPU_CHUNKS_IN_FLIGHT,
            segment_times=True,
            word_times=True,
            languages=model.vocabulary.languages,
            any_language=not model.vocabulary.languages,
            keywords=True,
            token_scores=True,
            on_gpu=model.runtime.on_gpu,
        )

    @property
    def alive(self) -> bool:
        return self._worker.alive

    @property
    def stats(self) -> EngineStats:
        return self._worker.stats

    def check_options(self, options: SpeechOptions) -> None:
        if options.prompt:
            message = "prompt must be left out with this model. Send names and terms as keywords"
            raise RequestError(message, parameter="prompt")

    def submit(self, tasks: Sequence[Task], owner: Hashable) -> list[Future[Any]]:
        return self._worker.submit(cast(Sequence[Decode], tasks), owner)
