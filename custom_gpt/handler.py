"""Text generation and chat from a GPT or a Llama, on Hugging Face Inference Endpoints."""

import gc
import os
import sys

# Not every container puts the repo on the path. In the checkout, shared/ is one level up.
_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = _HERE if os.path.isdir(os.path.join(_HERE, "shared")) else os.path.dirname(_HERE)
sys.path[:0] = [folder for folder in dict.fromkeys((_HERE, _ROOT)) if folder not in sys.path]
if __name__ == "__main__":
    gc.disable()  # until the model loads, since collecting would slow the imports by a third

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gpt_serving.chat import chat_defaults, load_prompter, read_variables, with_defaults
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
from safetensors import SafetensorError, safe_open

from shared.chat import Message, read_messages, refuse_unsupported
from shared.completion import Completion, Emit
from shared.errors import RequestError
from shared.generation.engine_thread import EngineThread
from shared.lazy import materialize
from shared.logs import configure_logging
from shared.options import Parameters, as_object
from shared.runtime.footprint import report_memory
from shared.settings import Settings

_CANNOT_STREAM = (
    "This container cannot stream. Leave out stream, or run the project's server: "
    "endpoint-handlers deploy --server"
)
_NO_TEMPLATE = (
    "These weights have no chat template, so they cannot take messages. Send a prompt as text, "
    "to /v1/completions or as inputs, or put a chat_template.jinja beside the weights"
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
        self._tokenizer, self._context = model.tokenizer, model.context
        self.tokenizer = RequestTokenizer(model.tokenizer, self._limits, model.context.positions)
        self._prompter = load_prompter(model.folder, model.tokenizer, self._limits)
        self.chat_defaults = chat_defaults(model.folder, self._limits) if self._prompter else None
        self._scoring_decoder, self.stats = model.scoring_decoder, self._thread.stats
        # By default a CPU loads the weights again in float32, when it first has to score a text.
        scores_apart = settings.dtype == "auto" and not model.runtime.on_gpu
        report_memory(__file__, _float32_bytes(model.folder) if scores_apart else 0)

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
        parameters = Parameters(data)
        inputs, messages = data.get("inputs"), _messages_in(data)
        several = messages is None and isinstance(inputs, list | tuple)
        if messages is not None:
            refuse_unsupported({**data, **as_object("parameters", data.get("parameters"))})
            prompts, options = self._conversation(read_messages(messages), data)
        else:
            options = self._options(parameters)
            prompts = self._prompts(inputs if several else [inputs], options)
        finished = self._thread.map(self._requests(prompts, options))
        finished.sort(key=lambda request: request.prompt.index)
        replies = [format_reply(request) for request in finished]
        return iter(replies) if several else replies[0]

    def complete(
        self, prompts: Sequence[str | Sequence[int]], parameters: Any = None
    ) -> Completion:
        """Start generating, and give the text as it comes. A refusal is raised at once."""
        options = self._options(Parameters({"parameters": parameters}))
        return self._start(self._prompts(prompts, options), options)

    def chat(self, messages: Sequence[Message], parameters: Any = None) -> Completion:
        """As `complete`, for the assistant's next message."""
        return self._start(*self._conversation(messages, {"parameters": parameters}))

    def read_options(self, parameters: Parameters) -> GenerationOptions:
        return read_options(parameters, self._limits)

    def _conversation(
        self, messages: Sequence[Message], data: Mapping[str, Any]
    ) -> tuple[list[TextPrompt], GenerationOptions]:
        if not (self._prompter and self.chat_defaults):
            raise RequestError(_NO_TEMPLATE, parameter="messages")
        given = with_defaults(data, self.chat_defaults)
        variables, options = read_variables(given), self._options(given)
        return self._prompts([self._prompter(messages, variables)], options), options

    def _start(self, prompts: list[TextPrompt], options: GenerationOptions) -> Completion:
        return Completion(
            [len(prompt.tokens) for prompt in prompts],
            options.sequences,
            lambda emit: self._thread.submit(self._requests(prompts, options, emit)),
        )

    def _options(self, parameters: Parameters) -> GenerationOptions:
        options = self.read_options(parameters)
        parameters.finish(strict=self._settings.strict_parameters)
        return options

    def _prompts(self, inputs: Any, options: GenerationOptions) -> list[TextPrompt]:
        return parse_prompts(inputs, options, self._tokenizer, self._limits, self._context)

    def _requests(
        self, prompts: list[TextPrompt], options: GenerationOptions, emit: Emit | None = None
    ) -> list[TextRequest]:
        if options.scores_prompt:
            self._scoring_decoder.get()
        return make_requests(prompts, options, self._tokenizer, emit)


def _float32_bytes(folder: Path) -> int:
    """Of the weights, where they are safetensors, as they are in a published repo."""
    count = 0
    for file in folder.glob("model*.safetensors"):
        with contextlib.suppress(SafetensorError, OSError), safe_open(file, "np") as tensors:
            names = tensors.keys()
            count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    return 4 * count


def _messages_in(data: Mapping[str, Any]) -> Any:
    """The default container insists on `inputs`, so a conversation may come under that name."""
    inputs = data.get("inputs")
    if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping):
        return inputs
    return None if inputs else data.get("messages")


def __getattr__(name: str) -> Any:
    """The training classes, on demand: serving does without transformers and its slow import."""
    if name not in ("CustomGPTConfig", "HuggingFaceGPT"):
        raise AttributeError(name)
    import nova_model

    return getattr(nova_model, name)


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__)
