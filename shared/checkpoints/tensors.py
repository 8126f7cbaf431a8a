"""Read a checkpoint's tensors strictly. No code in it is ever run."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from shared.checkpoints import pickles
from shared.checkpoints.json_files import read_json
from shared.checkpoints.locating import WEIGHTS
from shared.errors import StartupError


def has_weights(folder: Path) -> bool:
    """Whether `weight_files` has anything to find."""
    return any(any(folder.glob(pattern)) for pattern in WEIGHTS)


def weight_files(folder: Path) -> list[Path]:
    """The files of a transformers checkpoint, whole or sharded, with safetensors preferred."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.exists():
            shards = set(read_json(index).get("weight_map", {}).values())
            return [folder / shard for shard in sorted(shards)]
    raise StartupError(f"{folder} has no weights: model.safetensors is missing")


def guard_pickles(folder: Path) -> None:
    """Call this before another library loads a folder: none of them checks pickles as we do."""
    for file in weight_files(folder):
        if file.suffix != ".safetensors":
            pickles.guard(file)


def modern_name(name: str) -> str:
    """The first BERT checkpoints call a norm's weight and bias gamma and beta."""
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _read_tensor(file: Path, name: str) -> torch.Tensor:
    # Mapping the file anew for each tensor lets its pages go as soon as it is converted.
    with safe_open(file, framework="pt") as stored:
        return stored.get_tensor(name)


class Tensors:
    """A checkpoint's tensors, read on demand and checked against the shapes a model expects."""

    def __init__(self, origin: str, readers: Mapping[str, Callable[[], torch.Tensor]]) -> None:
        self.origin = origin
        self._readers = dict(readers)
        self._untaken = set(readers)

    @classmethod
    def in_memory(cls, origin: str, tensors: Mapping[str, torch.Tensor]) -> "Tensors":
        return cls(origin, {name: tensor.detach for name, tensor in tensors.items()})

    @classmethod
    def open(cls, path: Path) -> "Tensors":
        """Open a checkpoint's folder, or one file of tensors."""
        readers: dict[str, Callable[[], torch.Tensor]] = {}
        files = weight_files(path) if path.is_dir() else [path]
        for file in files:
            if file.suffix != ".safetensors":
                # A copy stays valid if a trainer overwrites the file, which is only mapped.
                loaded = pickles.read_state_dict(file)
                readers |= {name: tensor.detach().clone for name, tensor in loaded.items()}
                continue
            try:
                with safe_open(file, framework="pt") as stored:
                    names = stored.keys()
            except Exception as error:
                raise StartupError(f"{file} cannot be read: {error}") from error
            readers |= {name: functools.partial(_read_tensor, file, name) for name in names}
        return cls(str(files[0] if len(files) == 1 else path), readers)

    @property
    def names(self) -> list[str]:
        return list(self._readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def renamed(self, rename: Callable[[str], str | None]) -> "Tensors":
        """The same tensors under new names. A name mapped to None is dropped."""
        pairs = ((rename(name), reader) for name, reader in self._readers.items())
        return Tensors(self.origin, {name: reader for name, reader in pairs if name is not None})

    def without(self, dropped: str) -> "Tensors":
        return self.renamed(lambda name: None if name == dropped else name)

    def reader(self, name: str) -> Callable[[], torch.Tensor]:
        """Gives the tensor as it is stored, of any type."""
        return self._readers[name]

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor in float32, whatever precision it is stored in. No shape means any."""
        if name not in self._readers:
            raise StartupError(f"{self.origin} lacks the tensor {name}")
        tensor = self._readers[name]()
        if shape and tuple(tensor.shape) != shape:
            raise StartupError(
                f"{self.origin}: the tensor {name} has shape {list(tensor.shape)}, "
                f"but the config needs {list(shape)}"
            )
        if not tensor.is_floating_point():
            raise StartupError(f"{self.origin}: the tensor {name} is {tensor.dtype}, not a float")
        self._untaken.discard(name)
        return tensor.float()

    def biased(self, layer: str, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's weight and its bias, which is zero if it has none."""
        weight, name = self.take(f"{layer}.weight", *shape), f"{layer}.bias"
        return weight, self.take(name, len(weight)) if name in self else torch.zeros(len(weight))

    def refuse_leftovers(self) -> None:
        """Tensors that nothing took mean that the config describes another model."""
        if self._untaken:
            names = ", ".join(sorted(self._untaken)[:5])
            raise StartupError(f"{self.origin} has tensors that its config does not use: {names}")


@dataclass(frozen=True)
class Converted:
    """A model that was read from another format, as transformers would have saved it."""

    tensors: Tensors
    config: dict[str, Any]
    generation_config: dict[str, Any] = field(default_factory=dict)  # what the format adds to it
