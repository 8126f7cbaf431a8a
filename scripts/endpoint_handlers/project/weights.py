"""Which files of a checkpoint go into a repo: one format, configs and tokenizer, never code."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import hf_hub_download

from endpoint_handlers.console import Failure
from endpoint_handlers.project import card, hub_client, record
from endpoint_handlers.project.card import Card, Credit
from endpoint_handlers.project.files import File
from endpoint_handlers.project.folders import Folder, is_litter, list_files

Listed = Sequence[Sequence[str]]  # as in Folder.listed_files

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
    ("*.pth",),
)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")  # also in the order of preference
_COMPANIONS = (
    "*config.json",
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
_PICKLES = ("*.bin", "*.pt", "*.pth")
_TRAINING_STATE = ("optimizer*", "scheduler.*", "scaler.pt", "rng_state*", "training_args.*")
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
    found = matching(names, _ANY_FORMAT)
    return [name for name in found if not matching([Path(name).name], _TRAINING_STATE)]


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


def _loaded(names: Collection[str]) -> list[str]:
    return sorted({*tensor_files(names), *[name for name in _ADAPTERS if name in names][:1]})


def pickled_tensors(names: Collection[str]) -> list[str]:
    """The pickles that a handler would load from these files, an adapter's included."""
    return matching(_loaded(names), _PICKLES)


def named_by(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """The files that are at these paths, or below them. A * stops at a slash, as in a shell."""
    wanted = [Path(pattern).parts for pattern in patterns]
    return [
        name
        for name in names
        if any(
            len(parts := name.split("/")) >= len(one) and all(map(fnmatchcase, parts, one))
            for one in wanted
        )
    ]


def select(names: Collection[str], listed: Listed = ()) -> list[str]:
    top = (name for name in names if "/" not in name)
    chosen = {*_loaded(names), *matching(top, _COMPANIONS + LICENCES)}
    for choices in listed:
        # A choice between formats has been made already.
        if len(choices) == 1 or not named_by(tensor_files(names), choices):
            chosen.update(name for name in named_by(names, choices) if not is_litter(Path(name)))
    return sorted(chosen - {record.NAME})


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

    def extras(self, listed: Listed) -> list[str]:
        """The files that are here only because the folder lists them."""
        return sorted({*select(self.files, listed)} - {*select(self.files)})

    @classmethod
    def among(
        cls,
        source: str,
        files: dict[str, File],
        listed: Listed,
        revision: str | None = None,  # only weights on the Hub have one
    ) -> "Weights":
        chosen = {name: files[name] for name in select(files, listed)}
        if not tensor_files(chosen):
            # Of a checkpoint's sub-folder only the JSON is taken, since tensors are slow to hash.
            others = {*matching(files, _UNPREPARED)} - {*matching(files, _TRAINING_STATE)}
            chosen |= {n: files[n] for n in others if "/" not in n or n.endswith(".json")}
        return cls(source, chosen, Credit(revision and source, revision, _licence(source, files)))


def base_models(folder: Folder, weights: Weights) -> dict[str, str]:
    """The Hub repos that these weights build on, by the sub-folder that each is bundled in."""
    if not folder.base_models or "config.json" not in weights.files:
        return {}
    try:
        config = dict(json.loads(hub_client.read(weights.files["config.json"])))
    except (ValueError, TypeError):  # `check` reports it
        return {}
    named = {role: config.get(key) for role, key in folder.base_models.items()}
    return {role: repo for role, repo in named.items() if repo and hub_client.is_repo_id(repo)}


def _licence(source: str, files: dict[str, File]) -> dict[str, str]:
    if card.NAME not in files:
        return {}
    try:
        return Card.parse(hub_client.read(files[card.NAME])).licence
    except ValueError as error:
        raise Failure(f"The licence in {source}'s {card.NAME} cannot be read: {error}") from error


def _local_files(folder: Path, listed: Listed) -> dict[str, File]:
    found = [*folder.iterdir(), *folder.glob("*checkpoint*/*")]
    for path in (path for choices in listed for one in choices for path in folder.glob(one)):
        found += list_files(path).values() if path.is_dir() else [path]
    return {file.relative_to(folder).as_posix(): file for file in found if file.is_file()}


def _cached_snapshot(repo: str) -> Path | None:
    try:
        return Path(hf_hub_download(repo, "config.json")).parent
    except Exception:
        return None


def _from_hub(repo: str, listed: Listed, cache_ok: bool) -> Weights:
    try:
        snapshot = hub_client.Snapshot.read(repo)
    except Failure:
        if not cache_ok or (cached := _cached_snapshot(repo)) is None:
            raise
        try:  # a mirror can name a newer commit than it holds, and still serve this one
            snapshot = hub_client.Snapshot.read(repo, cached.name)
        except Failure:
            return Weights.among(repo, _local_files(cached, listed), listed, cached.name)
    return Weights.among(repo, dict(snapshot.files), listed, snapshot.revision)


def find_weights(source: str, listed: Listed = (), *, cache_ok: bool = False) -> Weights:
    """A local folder or file, or a Hub repo. With `cache_ok`, a cached copy serves offline."""
    path = Path(source).expanduser().absolute()
    if path.is_file():
        return Weights(str(path), {path.name: path}, Credit())
    if path.is_dir():
        weights = Weights.among(str(path), _local_files(path, listed), listed)
    elif hub_client.is_repo_id(source):
        try:
            weights = _from_hub(source, listed, cache_ok)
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
