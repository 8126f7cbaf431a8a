"""Sentence embeddings, batched across requests."""

import os
import sys

# Not every container puts the repo on the path. In the checkout, shared/ is one level up.
_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = _HERE if os.path.isdir(os.path.join(_HERE, "shared")) else os.path.dirname(_HERE)
sys.path[:0] = [folder for folder in dict.fromkeys((_HERE, _ROOT)) if folder not in sys.path]
if not os.path.isdir(os.path.join(_ROOT, "shared")):  # outside it, the command has a copy
    from endpoint_handlers.project.folders import make_shared_importable

    make_shared_importable()

from collections.abc import Generator, Sequence
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from shared import values
from shared.checkpoint import guard_pickles, locate
from shared.errors import TooLargeError
from shared.logs import configure_logging
from shared.runtime.worker import Job, Worker

MAX_TEXTS, MAX_CHARACTERS = 10_000, 10_000


class Embedder:
    """A `BatchModel`. An item is a text, and its result is a vector."""

    def __init__(self, path: str) -> None:
        guard_pickles(folder := locate(path))
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._model = AutoModel.from_pretrained(folder).to(
            "cuda" if torch.cuda.is_available() else "cpu"
        )

    def batch_key(self, text: str) -> int:
        return len(text).bit_length()  # similar lengths need little padding

    def batch_share(self, text: str) -> float:
        return max(1 / 64, len(text) / 20_000)

    def run(self, jobs: Sequence[Job[str, list[float]]]) -> Generator[None, None, None]:
        texts = [job.item for job in jobs]
        tokens = self._tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        yield
        rows = self._model(**tokens.to(self._model.device)).last_hidden_state
        sums = (rows * tokens["attention_mask"][..., None]).sum(1)
        for job, vector in zip(jobs, torch.nn.functional.normalize(sums).tolist(), strict=True):
            job.finish(vector)


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        configure_logging()
        self._worker: Worker[str, list[float]] = Worker(lambda: Embedder(path))

    @property
    def alive(self) -> bool:
        return self._worker.alive

    def __call__(self, data: dict[str, Any]) -> list[list[float]]:
        given = data.get("inputs")
        texts = given if isinstance(given, list) else [given]
        if len(texts) > MAX_TEXTS:
            raise TooLargeError(f"A request may hold at most {MAX_TEXTS} texts", parameter="inputs")
        return self._worker.map([values.to_text("inputs", one, MAX_CHARACTERS) for one in texts])


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__)
