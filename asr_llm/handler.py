"""Speech to text through a language model, on Hugging Face Inference Endpoints."""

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

from asr_pipeline import ASRPipeline

from shared.errors import RequestError
from shared.logs import configure_logging
from shared.options import Parameters
from shared.runtime.footprint import report_memory
from shared.settings import Settings
from shared.speech.engine import SpeechOptions


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        configure_logging()
        self.pipeline = ASRPipeline(path, Settings.from_env())
        report_memory(__file__)

    @property
    def alive(self) -> bool:
        return self.pipeline.engine.alive

    def read_options(self, parameters: Parameters) -> SpeechOptions:
        return self.pipeline.engine.read_options(parameters)

    def read_parameters(self, parameters: Parameters) -> SpeechOptions:
        return self.pipeline.read_parameters(parameters)

    def __call__(self, data: dict[str, Any]) -> Any:
        parameters = Parameters(data)
        if data.get("inputs") is None:
            raise RequestError("Missing 'inputs' in request data", parameter="inputs")
        return self.pipeline.answer(data["inputs"], parameters)


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__)
