"""Load a checkpoint on torch: on our own layers where they compute it, or else by transformers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import transformers

from advert_classifier.captured import CapturedModel
from advert_classifier.checkpoint import ClassifierCheckpoint
from advert_classifier.families import is_packed, read_weights
from advert_classifier.packed import PackedModel
from advert_classifier.plan import LogitsFunction, padding_groups
from advert_classifier.tokens import Tokens, padded
from shared.checkpoints.transformers_models import load_pretrained
from shared.runtime.device import Runtime


class TransformersClassifier:
    """Any sequence classifier that transformers has."""

    def __init__(self, checkpoint: ClassifierCheckpoint, runtime: Runtime) -> None:
        model_class = transformers.AutoModelForSequenceClassification
        model = load_pretrained(
            model_class, checkpoint.folder, runtime.dtype, runtime.device, flash=False
        )
        if getattr(model.config, "pad_token_id", None) is None:
            model.config.pad_token_id = -1  # decoders refuse batches without one
        self._model = model
        self._device = runtime.device
        self._pad_id = checkpoint.pad_id
        self._padding = checkpoint.padding_allowed(runtime.on_gpu)
        self._input_names = checkpoint.tokenizer.pretrained.model_input_names

    def __call__(self, batch: Sequence[Tokens]) -> np.ndarray:
        return np.concatenate([self._run(group) for group in padding_groups(batch, self._padding)])

    def _run(self, group: Sequence[Tokens]) -> np.ndarray:
        inputs = {
            name: torch.from_numpy(values).to(self._device)
            for name, values in padded(group, self._pad_id).items()
            if name in self._input_names
        }
        return self._model(**inputs).logits.float().cpu().numpy()


def in_float32(runtime: Runtime) -> Runtime:
    return replace(runtime, dtype=torch.float32, int8=False)


def load_torch(checkpoint: ClassifierCheckpoint, runtime: Runtime) -> LogitsFunction:
    if not is_packed(checkpoint.config):
        return TransformersClassifier(checkpoint, runtime)
    return (CapturedModel if runtime.host_bound else PackedModel)(read_weights(checkpoint), runtime)
