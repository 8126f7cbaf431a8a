"""Open a checkpoint of the Llama family, in transformers' format."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from gpt_serving.checkpoint import file_versions
from gpt_serving.context import Context
from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.refusals import LLAMA_MODELS
from shared.checkpoints.tensors import Tensors
from shared.errors import StartupError
from shared.models.llama_weights import EMBEDDINGS, LlamaWeights, max_positions, unsupported
from shared.settings import env_integer

# The rotary table, each slot's state and a prefill's memory all grow with the context.
_DEFAULT_POSITIONS = 8192


def is_llama(path: Path) -> bool:
    """A trainer's own .pt file describes itself, whatever config lies beside it."""
    if path.is_file() and path.suffix not in (".safetensors", ".bin"):
        return False
    folder = path if path.is_dir() else path.parent
    has_config = (folder / "config.json").exists()
    return has_config and ConfigFile(folder).values.get("model_type") in LLAMA_MODELS


class LlamaCheckpoint:
    """Each tensor is checked as it is read, since a large model is slow to read twice."""

    def __init__(self, path: Path) -> None:
        self.folder, self.file = path if path.is_dir() else path.parent, path
        self.versions = file_versions(path)
        self._config = config = ConfigFile(self.folder)
        if setting := unsupported(config):
            raise StartupError(
                f"{config.path} has {setting}, which this endpoint does not compute. "
                "Deploy the model on vLLM's own server"
            )
        longest = max_positions(config)
        positions = env_integer("MAX_MODEL_LEN", min(longest, _DEFAULT_POSITIONS), 2, longest)
        self.context = Context(positions, slides=False, longest=longest)
        self.stored = Tensors.open(path)
        self.origin = self.stored.origin
        if EMBEDDINGS not in self.stored:
            raise StartupError(f"{self.origin} lacks the tensor {EMBEDDINGS}")
        embeddings = self.stored.reader(EMBEDDINGS)()
        self.vocab_size, self.embedding_dtype = len(embeddings), embeddings.dtype

    def weights(self, vocabulary: int) -> LlamaWeights:
        readers = {name: functools.partial(self._read, name) for name in self.stored.names}
        tensors = Tensors(self.origin, readers)
        return LlamaWeights(self._config, tensors, vocabulary, self.context.positions)

    def check(self, vocabulary: int) -> None:
        """Read every tensor, as serving would."""
        weights = self.weights(vocabulary)
        for _ in weights.layers():
            pass
        weights.embeddings()
        weights.head()
        weights.tensors.refuse_leftovers()

    def _read(self, name: str) -> Tensor:
        """A copy, which stays valid if a trainer overwrites the file."""
        tensor = self.stored.reader(name)()
        if not tensor.is_floating_point():
            return tensor  # for `Tensors.take` to refuse
        tensor = tensor.to(torch.float32, copy=True)
        if not tensor.sum().isfinite():
            raise StartupError(f"{self.origin}: the tensor {name} holds NaN or infinity")
        return tensor
