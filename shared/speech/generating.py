"""A `SpeechEngine` over the generation engine, for the models that this project decodes itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from shared.audio import SAMPLE_RATE
from shared.audio.chunks import Chunk
from shared.generation.engine import Engine
from shared.generation.engine_thread import EngineThread
from shared.generation.scheduler import OPEN_SHARE
from shared.generation.sequence import Request
from shared.runtime.feed import SteadyOwner
from shared.speech.engine import Task


def warm_up_chunk() -> Chunk:
    return Chunk(0, np.random.default_rng(0).normal(0, 0.01, SAMPLE_RATE).astype(np.float32))


class GeneratingEngine(ABC):
    """`load` is called on the model's thread."""

    def __init__(self, load: Callable[[], Engine]) -> None:
        self._thread = EngineThread(load)
        self.stats = self._thread.stats
        self.chunks_in_flight = max(
            1, int(self._thread.engine.model.limits.max_sequences * OPEN_SHARE)
        )
        self.in_order = self._thread.engine.model.runtime.host_bound

    @abstractmethod
    def _request(self, task: Task) -> Request: ...

    @property
    def alive(self) -> bool:
        return self._thread.alive

    def submit(self, tasks: Sequence[Task], owner: Hashable) -> list[Future[Any]]:
        requests = [self._request(task) for task in tasks]
        for request, task in zip(requests, tasks, strict=True):
            request.priority = task.options.priority
            request.fixed_slots = owner.width if isinstance(owner, SteadyOwner) else 0
        return self._thread.submit(requests, owner)
