"""Any other causal language model, run by transformers one chunk at a time."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from shared.checkpoint import Tensors
from shared.errors import StartupError
from shared.runtime.device import Runtime, use_threads
from speech_llm.language import Rows
from speech_llm.tokens import Prompt
from speech_llm.transformers_models import load_stock, stock_config

_UNSTATED_POSITIONS = 8192


class StockLanguageModel:
    position_bytes: int | None = None

    def __init__(
        self, folder: Path, tuned: Tensors | None, vocabulary: int, runtime: Runtime
    ) -> None:
        config = stock_config(folder).get_text_config()
        self.runtime, self.vocabulary = replace(runtime, int8=False), vocabulary
        self.model = load_stock(transformers.AutoModelForCausalLM, folder, runtime)
        if tuned is not None:
            _overwrite(self.model, tuned, vocabulary)
        self.width: int = self.model.get_input_embeddings().embedding_dim
        self.positions: int = getattr(config, "max_position_embeddings", _UNSTATED_POSITIONS)
        self.description = f"transformers in {self.runtime.precision}"

    @contextlib.contextmanager
    def open(self, rows: int, room: int) -> Iterator[Rows]:
        yield _StockRows(self)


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


class _StockRows:
    def __init__(self, owner: StockLanguageModel) -> None:
        self._owner, self._model = owner, owner.model
        accepted = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        # Left to themselves, transformers 4's models make caches that cannot grow or be reordered.
        old = transformers.__version__.startswith("4.")
        self._cache: Any = transformers.DynamicCache() if old else None

    def _embed(self, ids: Sequence[int]) -> Tensor:
        tokens = torch.tensor(ids, dtype=torch.int64, device=self._model.device)
        embedded: Tensor = self._model.get_input_embeddings()(tokens)
        return embedded

    def _forward(self, embedded: Tensor) -> Tensor:
        use_threads(self._owner.runtime.threads)
        cache = {self._cache_name: self._cache}
        output = self._model(inputs_embeds=embedded, use_cache=True, **cache, **self._last_only)
        self._cache = getattr(output, self._cache_name)
        logits: Tensor = output.logits[:, -1, : self._owner.vocabulary].float()
        return logits

    def read(self, prompts: Sequence[Prompt]) -> Iterator[None]:
        (prompt,) = prompts
        before, after = self._embed(prompt.before), self._embed(prompt.after[:-1])
        self._forward(torch.cat([before, prompt.frames.to(before), after])[None])
        yield

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        if len(parents) > 1:
            self._cache.reorder_cache(torch.tensor(parents, device=self._model.device))
        return self._forward(self._embed(tokens)[:, None])
