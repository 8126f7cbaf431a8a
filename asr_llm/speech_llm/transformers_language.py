"""Any other causal language model, run by transformers one chunk at a time."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from shared.checkpoints.tensors import Tensors
from shared.checkpoints.transformers_models import load_pretrained, pretrained_config
from shared.errors import StartupError
from shared.generation.model import EngineLimits
from shared.models.decoder import Prefilled
from shared.runtime.device import Runtime
from shared.runtime.work import Work
from speech_llm.generation import LanguageModel
from speech_llm.tokens import AudioPrompt, ChatTokenizer

_UNSTATED_POSITIONS = 8192


class TransformersLanguageModel(LanguageModel):
    position_bytes = 0  # its one sequence's cache is not counted

    def __init__(
        self, folder: Path, tuned: Tensors | None, tokenizer: ChatTokenizer, runtime: Runtime
    ) -> None:
        super().__init__(tokenizer, replace(runtime, int8=False))
        config = pretrained_config(folder).get_text_config()
        self._model = load_pretrained(
            transformers.AutoModelForCausalLM, folder, runtime.dtype, runtime.device
        )
        if tuned is not None:
            _overwrite(self._model, tuned, self.vocabulary_size)
        self.embed = self._model.get_input_embeddings()
        self.width = self.embed.embedding_dim
        self.description = f"transformers in {self.runtime.precision}"
        positions = getattr(config, "max_position_embeddings", _UNSTATED_POSITIONS)
        self.limits = EngineLimits(max_sequences=1, max_positions=positions, cache_bytes=0)
        accepted = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}

    def forward(self, embedded: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The last position's logits, and transformers' cache."""
        arguments = {self._cache_name: cache, **self._last_only}
        output = self._model(inputs_embeds=embedded, use_cache=True, **arguments)
        logits = output.logits[:, -1, : self.vocabulary_size].float()
        return logits, getattr(output, self._cache_name)

    def prefill_prompts(self, prompts: Sequence[AudioPrompt]) -> Work[list[Prefilled]]:
        (prompt,) = prompts
        before, after = (
            self.embed(torch.tensor(ids, dtype=torch.int64, device=self.runtime.device))
            for ids in (prompt.before, prompt.after)
        )
        # Left to themselves, transformers 4's models make caches that cannot grow or be reordered.
        empty = transformers.DynamicCache() if transformers.__version__.startswith("4.") else None
        embedded = torch.cat([before, prompt.frames.to(before), after])
        logits, cache = self.forward(embedded[None], empty)
        yield len(prompt)
        return [Prefilled(len(prompt), cache, logits=logits[0])]

    def own_cache(self) -> "_TransformersCache":
        return _TransformersCache(self)

    def widen(self, runtime: Runtime) -> None:
        self.runtime = runtime
        for parameter in self._model.parameters():  # its rotary buffers must stay in float32
            parameter.data = parameter.to(runtime.dtype)


def _overwrite(model: Any, tuned: Tensors, vocabulary: int) -> None:
    """Tied tensors are taken once. The tuned embeddings have the resized vocabulary's rows."""
    tables = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    for name, parameter in model.named_parameters():
        if not any(parameter is table for table in tables):
            parameter.copy_(tuned.take(name, *parameter.shape))
            continue
        table = tuned.take(name)[:vocabulary]
        if table.shape != parameter[:vocabulary].shape:
            raise StartupError(f"{tuned.origin}: the tensor {name} does not fit the base model")
        parameter[:vocabulary] = table
    known = model.state_dict()
    tuned.renamed(lambda name: None if name in known else name).refuse_leftovers()


class _TransformersCache:
    """One chunk's cache. The prompt fills one row, which the first `reorder` gives each beam."""

    def __init__(self, model: TransformersLanguageModel) -> None:
        self._model = model
        self._cache: Any = None

    def insert(self, slot: int, prompt: Prefilled) -> None:
        self._cache, self._one_row = prompt.cache, True

    def move(self, source: int, target: int, length: int) -> None:
        raise AssertionError("A batch of one slot has nowhere to move it")

    def free(self, slot: int, length: int) -> None:
        self._cache = None

    def forward(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        logits, self._cache = self._model.forward(self._model.embed(tokens.T), self._cache)
        return logits[None]

    def reorder(self, parents: Tensor, length: int) -> None:
        self._cache.reorder_cache(torch.zeros_like(parents[0]) if self._one_row else parents[0])
        self._one_row = False
