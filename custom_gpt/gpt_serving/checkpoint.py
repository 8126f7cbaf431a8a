"""Open a GPT checkpoint in any trainer's layout, and give its tensors in nanoGPT's."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt_serving.config import read_config
from gpt_serving.context import Context
from shared.checkpoints.contents import only_checkpoint
from shared.checkpoints.json_files import read_json
from shared.checkpoints.pickles import read_torch_file
from shared.checkpoints.tensors import Tensors, has_weights, weight_files
from shared.errors import StartupError

# Prefixes that torch.compile, DistributedDataParallel and the models themselves add to names.
_WRAPPERS = ("_orig_mod", "module", "transformer")
_CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(bias|masked_bias)")
_LAYER_MATRIX = re.compile(r"h\.\d+\.(attn|mlp)\.\w+\.weight")
_STEP_FILE = re.compile(r"model_(\d+)\.pt")  # build-nanogpt saves one every few thousand steps
_STATE_KEYS = ("model", "model_state_dict", "state_dict")
_EMBEDDING, _HEAD = "wte.weight", "lm_head.weight"


class GPTCheckpoint:
    """Checked whole when opened. Tensors are then read on demand, to keep start-up memory low."""

    def __init__(self, path: Path) -> None:
        self.folder = path if path.is_dir() else path.parent
        self.file = file = _find_weights(path) if path.is_dir() else path
        self.versions = file_versions(file)
        stored, saved_settings, self.dataset = _open(file)
        self.origin = stored.origin
        self._tensors = _with_plain_names(stored)
        self._stated = _stated_settings(self.folder, saved_settings)
        # Only c_attn's shape shows that transformers stored the matrices transposed.
        rows, columns = self._matrix_shape("h.0.attn.c_attn.weight")
        self._transposed = columns > rows
        self.config = read_config(self.origin, self._stated, self._inferred_settings())
        self.vocab_size, self.context = self.config.vocab_size, Context(self.config.block_size)
        for name, shape in self.config.shapes().items():
            if not self._take(name, *shape).sum().isfinite():
                raise StartupError(f"{self.origin}: the tensor {name} holds NaN or infinity")
        self._tensors.refuse_leftovers()

    def tensor(self, name: str) -> Tensor:
        """A float32 copy, which stays valid if a trainer overwrites the file."""
        tensor = self._take(name).clone(memory_format=torch.contiguous_format)
        if match := re.fullmatch(r"h\.(\d+)\.attn\.c_attn\.\w+", name):
            tensor[: self.config.n_embd] *= self._query_scale(int(match[1]))
        return tensor

    def layer(self, name: str) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of a linear layer or a norm."""
        bias = self.tensor(f"{name}.bias") if self.config.bias else None
        return self.tensor(f"{name}.weight"), bias

    def head(self) -> Tensor:
        return self.tensor(_EMBEDDING if self.config.tie_word_embeddings else _HEAD)

    def state_dict(self) -> dict[str, Tensor]:
        """Under the names that HuggingFaceGPT has. A tied head is left out."""
        return {
            f"transformer.{'' if name == _HEAD else 'transformer.'}{name}": self.tensor(name)
            for name in self.config.shapes()
        }

    def _take(self, name: str, *shape: int) -> Tensor:
        if name == _EMBEDDING and name not in self._tensors and self._may_be_tied():
            name = _HEAD
        if self._transposed and _LAYER_MATRIX.fullmatch(name):
            return self._tensors.take(name, *shape[::-1]).t()
        return self._tensors.take(name, *shape)

    def _may_be_tied(self) -> bool:
        return _HEAD in self._tensors and self._stated.get("tie_word_embeddings") is not False

    def _matrix_shape(self, name: str) -> tuple[int, int]:
        shape = self._tensors.take(name).shape
        if len(shape) != 2:
            raise StartupError(f"{self.origin}: the tensor {name} has shape {list(shape)}")
        return shape[0], shape[1]

    def _inferred_settings(self) -> dict[str, Any]:
        names = self._tensors.names
        layers = [int(match[1]) for name in names if (match := re.match(r"h\.(\d{1,4})\.", name))]
        block_size, width = self._matrix_shape("wpe.weight")
        tied = _HEAD not in names or self._take(_HEAD).equal(self._take(_EMBEDDING))
        return {
            "vocab_size": self._take(_EMBEDDING).numel() // max(width, 1),
            "block_size": block_size,
            "n_embd": width,
            "n_layer": max(layers) + 1,
            "bias": any(name.endswith(".bias") for name in names),
            "tie_word_embeddings": tied,
        }

    def _query_scale(self, layer: int) -> float:
        """Folds the two ways in which a GPT-2 config can rescale attention into the queries."""
        if self._stated.get("model_type") != "gpt2":
            return 1.0
        scale = 1.0
        if not self._stated.get("scale_attn_weights", True):
            scale *= (self.config.n_embd / self.config.n_head) ** 0.5
        if self._stated.get("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        return scale


def file_versions(weights: Path) -> list[tuple[int, int]]:
    """Changes when the weights, which may be a folder of shards, or their config are saved anew."""
    if weights.is_dir():
        files = [*weights.glob("*model*"), weights / "config.json"]
    else:
        files = [weights, weights.with_name("config.json")]
    states = (file.stat() for file in sorted(files) if file.is_file())
    return [(state.st_size, state.st_mtime_ns) for state in states]


def _find_weights(folder: Path) -> Path:
    """A file of weights, or the folder itself where they are sharded."""
    if has_weights(folder):
        files = weight_files(folder)
        return files[0] if len(files) == 1 else folder
    if (folder / "ckpt.pt").exists():
        return folder / "ckpt.pt"
    suffixes = (".pt", ".pth", ".safetensors")
    found = sorted(file.name for file in folder.iterdir() if file.suffix in suffixes)
    if steps := {int(m[1]): name for name in found if (m := _STEP_FILE.fullmatch(name))}:
        return folder / steps[max(steps)]
    if not found:
        raise StartupError(
            f"{folder} has no weights: no model.safetensors, pytorch_model.bin or .pt file"
        )
    return folder / only_checkpoint(folder, found)


def _open(file: Path) -> tuple[Tensors, dict[str, Any], str | None]:
    """The tensors, the settings saved with them, and the name of nanoGPT's data set."""
    if file.is_dir() or file.suffix == ".safetensors":
        return Tensors.open(file), {}, None
    saved = read_torch_file(file)
    if not isinstance(saved, dict):
        raise StartupError(f"{file} holds a {type(saved).__name__}, not a checkpoint")
    state = next((saved[key] for key in _STATE_KEYS if isinstance(saved.get(key), dict)), saved)
    named = {str(name): value for name, value in state.items() if isinstance(value, Tensor)}
    tensors = Tensors.in_memory(str(file), named)
    config = saved.get("config")
    config = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    if isinstance(saved.get("model_args"), dict):  # nanoGPT, whose config is that of the training
        settings, dataset = {"gelu": "exact"} | saved["model_args"], config.get("dataset")
        return tensors, settings, dataset if isinstance(dataset, str) else None
    return tensors, config, None


def _stated_settings(folder: Path, saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's own settings win, but none records its GELU, which config.json can set."""
    file = folder / "config.json"
    beside = read_json(file) if file.exists() else {}
    if "n_head" not in saved:
        return saved | beside
    return saved | {name: beside[name] for name in ("gelu",) if name in beside}


def _plain_name(name: str) -> str | None:
    plain = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    return None if _CAUSAL_MASK.fullmatch(plain) else plain


def _with_plain_names(tensors: Tensors) -> Tensors:
    first: dict[str, str] = {}
    for name in tensors.names:
        plain = _plain_name(name)
        if plain is not None and first.setdefault(plain, name) != name:
            raise StartupError(f"{tensors.origin} has one tensor twice: {first[plain]} and {name}")
    return tensors.renamed(_plain_name)
