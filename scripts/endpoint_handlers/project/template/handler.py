"""A toy model that adds up the scores of a text's words. Put your own in its place."""

import os
import sys

# Not every container puts the repo on the path. In the checkout, shared/ is one level up.
_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = _HERE if os.path.isdir(os.path.join(_HERE, "shared")) else os.path.dirname(_HERE)
sys.path[:0] = [folder for folder in dict.fromkeys((_HERE, _ROOT)) if folder not in sys.path]
if not os.path.isdir(os.path.join(_ROOT, "shared")):  # outside it, the command has a copy
    from endpoint_handlers.project.folders import make_shared_importable

    make_shared_importable()

import json
import math
import re
from pathlib import Path
from typing import Any

from loguru import logger
from safetensors.numpy import load_file

from shared import values
from shared.errors import StartupError
from shared.logs import configure_logging
from shared.options import Parameters
from shared.runtime.footprint import report_memory
from shared.settings import Settings, env_integer


def load_scores(folder: Path) -> dict[str, float]:
    """For a torch model that batches across requests, see the project's docs/own-model.md."""
    try:
        words = json.loads((folder / "config.json").read_bytes())["words"]
        scores = load_file(folder / "model.safetensors")["scores"]
        return dict(zip(words, scores.tolist(), strict=True))
    except Exception as error:
        raise StartupError(f"{folder} does not hold this model's weights: {error}") from error


class EndpointHandler:
    alive = True  # the server's /health follows this

    def __init__(self, path: str = "") -> None:
        configure_logging()
        self._settings = Settings.from_env()
        self._max_characters = env_integer("MAX_CHARACTERS", 1_000_000)
        self._scores = load_scores(Path(path))
        logger.info("Loaded the scores of {} words", len(self._scores))
        report_memory(__file__)

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        parameters = Parameters(data)
        threshold = parameters.number("threshold", 0.5, 0, 1)
        parameters.finish(strict=self._settings.strict_parameters)
        text = values.to_text("inputs", data.get("inputs"), self._max_characters)

        total = sum(self._scores.get(word, 0.0) for word in re.findall(r"\w+", text.lower()))
        score = (1 + math.tanh(total / 2)) / 2
        return {"label": "positive" if score >= threshold else "negative", "score": round(score, 6)}


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__)
