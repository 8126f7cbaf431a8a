"""Which files of a checkpoint go into a repo: one format, configs and tokenizer, never code."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import hf_hub_download

from endpoint_handlers.console import Failure
from endpoint_handlers.project import card, hub_client
from endpoint_handlers.project.card import Card, Credit
from endpoint_handlers.project.files import File

# In the order that handlers prefer them. A format is there if its first pattern matches.
_FORMATS = (
    ("model.safetensors",),
    ("model-*-of-*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin",),
    ("pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    ("ckpt.pt",),
    ("model_*.pt",),
    ("model*.onnx", "model*.onnx_data"),
    ("*.safetensors",),
    ("*.pt",),
)
_COMPANIONS = (
    "*config.json",
    "adapter_model.safetensors",
    "added_tokens.json",
    "chat_template.*",
    "merges.txt",
    "meta.pkl",
    "normalizer.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "*.model",
)
_PICKLES = ("*.bin", "*.pt")
_TRAINING_STATE = ("optimizer*", "scheduler.*", "scaler.pt", "training_args.*")
# Signs of weights that `prepare_weights` converts, chooses among or refuses by name.
_UNPREPARED = ("*.bin", "*.gguf", "*.nemo", "*checkpoint*/*")
NO_WEIGHTS = "holds no weights: model.safetensors or pytorch_model.bin should be at its top level."
LICENCES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "NOTICE.md", "NOTICE.txt")
_ANY_FORMAT = tuple(
    f"*.{suffix}"
    for suffix in ("safetensors", "bin", "pt", "pth", "ckpt", "onnx", "h5", "msgpack", "gguf")
)


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def weight_like(names: Iterable[str]) -> list[str]:
    """Files that hold weights in any format, at any depth, whether or not a handler reads them."""
    return [name for name in matching(names, _ANY_FORMAT) if "training_args" not in name]


def tensor_files(names: Iterable[str]) -> list[str]:
    """The one format of weights that a handler would load from these files."""
    top = sorted(n for n in names if "/" not in n and not matching([n], _TRAINING_STATE))
    for patterns in _FORMATS:
        if matching(top, patterns[:1]):
            found = matching(top, patterns)
            if patterns == ("model_*.pt",):  # one for each training step
                return [max(found, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])]
            return found
    return []


def pickled_tensors(names: Iterable[str]) -> list[str]:
    """Those files of that format which are pickles."""
    return matching(tensor_files(names), _PICKLES)


def select(names: Collection[str]) -> list[str]:
    top = (name for name in names if "/" not in name)
    return sorted({*tensor_files(names), *matching(top, _COMPANIONS + LICENCES)})


@dataclass(frozen=True)
class Weights:
    source: str  # a Hub id, or an absolute path
    files: dict[str, File]
    credit: Credit
    prepared: str | None = None  # the local path that `source` was turned into

    @property
    def location(self) -> str:
        return self.prepared or self.source

    @property
    def on_hub(self) -> bool:
        return not all(isinstance(file, Path) for file in self.files.values())

    @classmethod
    def among(
        cls, source: str, files: dict[str, File], repo: str | None, revision: str | None
    ) -> "Weights":
        chosen = {name: files[name] for name in select(files)}
        if not tensor_files(chosen):
            # A checkpoint's state and config stand for it, as its tensors are slow to hash.
            others = {*matching(files, _UNPREPARED)} - {*matching(files, _TRAINING_STATE)}
            chosen |= {n: files[n] for n in others if "/" not in n or n.endswith(".json")}
        return cls(source, chosen, Credit(repo, revision, _licence(source, files)))


def _licence(source: str, files: dict[str, File]) -> dict[str, str]:
    if card.NAME not in files:
        return {}
    try:
        return Card.parse(hub_client.read(files[card.NAME])).licence
    except ValueError as error:
        raise Failure(f"The licence in {source}'s {card.NAME} cannot be read: {error}") from error


def _local_files(folder: Path) -> dict[str, File]:
    found = (*folder.iterdir(), *folder.glob("*checkpoint*/*"))
    return {file.relative_to(folder).as_posix(): file for file in found if file.is_file()}


def _cached_snapshot(repo: str) -> Path | None:
    try:
        return Path(hf_hub_download(repo, "config.json")).parent
    except Exception:
        return None


def _from_hub(repo: str, cache_ok: bool) -> Weights:
    try:
        snapshot = hub_client.Snapshot.read(repo)
    except Failure:
        if not cache_ok or (cached := _cached_snapshot(repo)) is None:
            raise
        try:  # a mirror can name a newer commit than it holds, and still serve this one
            snapshot = hub_client.Snapshot.read(repo, cached.name)
        except Failure:
            return Weights.among(repo, _local_files(cached), repo, cached.name)
    return Weights.among(repo, dict(snapshot.files), repo, snapshot.revision)


def find_weights(source: str, *, cache_ok: bool = False) -> Weights:
    """A local folder or file, or a Hub repo. With `cache_ok`, a cached copy serves offline."""
    path = Path(source).expanduser().absolute()
    if path.is_file():
        return Weights(str(path), {path.name: path}, Credit())
    if path.is_dir():
        weights = Weights.among(str(path), _local_files(path), None, None)
    elif hub_client.is_repo_id(source):
        try:
            weights = _from_hub(source, cache_ok)
        except Failure as failure:
            raise Failure(
                f"The weights {source} are not a local folder. {failure}\n"
                "To use others, add WEIGHTS= (--weights)."
            ) from failure
    else:
        raise Failure(f"The weights {source} are neither a folder, a file nor a Hub repo id.")
    if not (tensor_files(weights.files) or matching(weights.files, _UNPREPARED)):
        raise Failure(f"{source} {NO_WEIGHTS}")
    return weights
