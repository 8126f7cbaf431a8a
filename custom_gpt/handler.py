"""Text generation from a nanoGPT or GPT-2 checkpoint on Hugging Face Inference Endpoints."""

import gc
import os
import sys

# Not every container puts the repo on the path. In the checkout, shared/ is one level up.
_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = _HERE if os.path.isdir(os.path.join(_HERE, "shared")) else os.path.dirname(_HERE)
sys.path[:0] = [folder for folder in dict.fromkeys((_HERE, _ROOT)) if folder not in sys.path]
if __name__ == "__main__":
    gc.disable()  # until the model loads, since collecting would slow the imports by a third

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from gpt_serving.engine import GPTModel, start_engine
from gpt_serving.options import (
    GenerationLimits,
    GenerationOptions,
    TextPrompt,
    parse_prompts,
    read_options,
)
from gpt_serving.replies import format_reply
from gpt_serving.request import TextRequest, make_requests
from gpt_serving.tokenizing import RequestTokenizer
from loguru import logger

from shared.completion import Completion, Emit
from shared.errors import RequestError
from shared.generation.engine_thread import EngineThread
from shared.lazy import materialize
from shared.logs import configure_logging
from shared.options import Parameters
from shared.settings import Settings

_CANNOT_STREAM = (
    "This container cannot stream. Leave out stream, or run the project's server: "
    "endpoint-handlers deploy --server"
)


class EndpointHandler:
    def __init__(self, model_dir: str = "", device: Any = None, *, path: str = "") -> None:
        """`model_dir`, or `path`, is a folder, a checkpoint file or a Hub id."""
        configure_logging()
        settings = Settings.from_env()
        if device is not None:
            settings = replace(settings, device=str(device).lower())
        self._settings, self._limits = settings, GenerationLimits.from_env()
        self._thread = EngineThread(lambda: start_engine(model_dir or path, settings))
        model = cast(GPTModel, self._thread.engine.model)
        self._tokenizer, self._block_size = model.tokenizer, model.limits.max_positions
        self.tokenizer = RequestTokenizer(model.tokenizer, self._limits, self._block_size)
        self._scoring_decoder, self.stats = model.scoring_decoder, self._thread.stats

    @property
    def alive(self) -> bool:
        return self._thread.alive

    def __call__(self, data: Any) -> list[Any]:
        if isinstance(data, dict) and data.get("stream") is True:
            # Always raised: a client that awaits events reads an error object as an empty stream.
            raise RequestError(_CANNOT_STREAM, parameter="stream")
        try:
            return materialize(self.lazy_reply(data))
        except Exception as error:
            if self._settings.raise_errors:
                raise
            if not isinstance(error, RequestError):
                logger.exception("A request failed")
            return [{"error": str(error)}]

    def lazy_reply(self, data: Any) -> Iterator[Any]:
        """The reply with iterators for its lists. A refusal is raised at once."""
        options = self._options(data)
        inputs = data.get("inputs")
        several = isinstance(inputs, list | tuple)
        prompts = self._prompts(inputs if several else [inputs], options)
        finished = self._thread.map(self._requests(prompts, options))
        finished.sort(key=lambda request: request.prompt.index)
        replies = [format_reply(request) for request in finished]
        return iter(replies) if several else replies[0]

    def complete(
        self, prompts: Sequence[str | Sequence[int]], parameters: Any = None
    ) -> Completion:
        """Start generating, and give the text as it comes. A refusal is raised at once."""
        options = self._options({"parameters": parameters})
        parsed = self._prompts(prompts, options)
        return Completion(
            [len(prompt.tokens) for prompt in parsed],
            options.sequences,
            lambda emit: self._thread.submit(self._requests(parsed, options, emit)),
        )

    def read_options(self, parameters: Parameters) -> GenerationOptions:
        return read_options(parameters, self._limits)

    def _options(self, data: Any) -> GenerationOptions:
        parameters = Parameters(data)
        options = self.read_options(parameters)
        parameters.finish(strict=self._settings.strict_parameters)
        return options

    def _prompts(self, inputs: Any, options: GenerationOptions) -> list[TextPrompt]:
        return parse_prompts(inputs, options, self._tokenizer, self._limits, self._block_size)

    def _requests(
        self, prompts: list[TextPrompt], options: GenerationOptions, emit: Emit | None = None
    ) -> list[TextRequest]:
        if options.scores_prompt:
            self._scoring_decoder.get()
        return make_requests(prompts, options, self._tokenizer, emit)


def __getattr__(name: str) -> Any:
    """The training classes, on demand: serving does without transformers and its slow import."""
    if name not in ("CustomGPTConfig", "HuggingFaceGPT"):
        raise AttributeError(name)
    import nova_model

    return getattr(nova_model, name)


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__)
