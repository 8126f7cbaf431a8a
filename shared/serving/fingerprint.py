"""Name the weights that a server has loaded, and hash all that decides its results.

Only contents count, so a copy of the same files has the same fingerprint wherever it lies.
"""

import contextlib
import hashlib
import json
import os
import sys
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shared.errors import StartupError

if TYPE_CHECKING:  # a handler of one's own may be published without this package
    from shared.checkpoints.source import ModelFiles

PUBLISH_RECORD = "endpoint-handlers.json"

# A folder lists more as `settings` under [run]. The limits are here since they also cap defaults.
_SETTINGS = ("DTYPE", "MAX_BEAMS", "MAX_MODEL_LEN", "MAX_NEW_TOKENS")
# In the order that loaders prefer them. The first that is there counts.
_FORMATS = (
    ("model.safetensors",),
    ("model-*-of-*.safetensors",),
    ("pytorch_model*.bin",),
    ("*.safetensors", "*.pt", "*.pth", "*.bin"),
    ("*.onnx*",),
)
_ADAPTERS = ("adapter*.safetensors", "adapter*.bin")
_GRAPHS = ("onnx/*", "graph/*")  # which count where there are no other weights
_LOCATIONS = ("_name_or_path", "base_model_name_or_path", "audio_model_id", "text_model_id")
_NOT_WEIGHTS = (
    *(".*", "*/.*", "shared/*", "samples/*", "*.py", "*.pyc", "*.md", "*.sh", "*.toml"),
    *("requirements*.txt", "constraints*.txt", PUBLISH_RECORD),
)


def publish_record(folder: Path) -> dict[str, Any]:
    """Empty in a checkout."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / PUBLISH_RECORD).read_bytes()))
    return {}


def weights_name(weights: str) -> str:
    """A Hub id where one is known, and otherwise the last part of the path."""
    if not os.path.exists(weights or "."):
        return weights
    path = Path(os.path.abspath(weights))
    if path.parent.name == "snapshots" and path.parents[1].name.startswith("models--"):
        return path.parents[1].name.removeprefix("models--").replace("--", "/")
    return str((publish_record(path).get("weights") or {}).get("repo") or path.name)


def fingerprint(weights: str, folder: Path) -> str:
    """`folder` holds the handler. This reads all the weights, at about a gigabyte a second."""
    file = folder / "endpoint.toml"
    manifest = tomllib.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    table = manifest.get("weights", {})
    files = _checkpoint(weights, table) if "kind" in table else _any_files(weights)
    names = {*_SETTINGS, *manifest.get("run", {}).get("settings", ())} - {"TOKENIZER"}
    given = {name: os.environ.get(name, "").strip() for name in names}
    settings = {name: value for name, value in given.items() if value.lower() not in ("", "auto")}
    facts: dict[str, Any] = {"files": files, "settings": settings, "gpu": _uses_gpu()}
    if "audio" in manifest.get("smoke", {}):
        facts["speakers"] = _speaker_models()
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _uses_gpu() -> bool:
    """It decides what DTYPE=auto means."""
    torch, device = sys.modules.get("torch"), os.environ.get("DEVICE", "").strip().lower()
    return bool(torch and device != "cpu" and torch.cuda.is_available())


def _hash(file: Path) -> str:
    if file.name.endswith("config.json"):
        with contextlib.suppress(ValueError, AttributeError):
            # What a config points to is hashed by its own contents.
            config = {k: v for k, v in json.loads(file.read_bytes()).items() if k not in _LOCATIONS}
            return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _speaker_models() -> list[str]:
    try:
        from shared.speakers.sources import EMBEDDING, SEGMENTATION
    except ModuleNotFoundError:
        return []
    return [
        _hash(file) if (file := one.local_file()) else one.chosen or one.revision
        for one in (SEGMENTATION, EMBEDDING)
    ]


def _any_files(weights: str) -> dict[str, str]:
    """For a handler that loads its weights in a way of its own: every file but code and prose."""
    if not os.path.exists(weights or "."):
        from huggingface_hub import hf_hub_download

        return {"commit": Path(hf_hub_download(weights, "config.json")).parent.name}
    if (path := Path(weights)).is_file():
        return {"": _hash(path)}
    files = {file.relative_to(path).as_posix(): file for file in path.rglob("*")}
    return {
        name: _hash(file)
        for name, file in files.items()
        if not any(fnmatchcase(name, pattern) for pattern in _NOT_WEIGHTS) and file.is_file()
    }


def _checkpoint(weights: str, table: dict[str, Any]) -> dict[str, Any]:
    """Follows the loader to the checkpoint that it chose, and to all that it added to that."""
    from shared.checkpoints.contents import identify
    from shared.checkpoints.source import ModelFiles
    from shared.checkpoints.tokenizer_search import find_tokenizer

    contents = identify(weights, table["kind"])
    source = contents.source
    facts = {"weights": _model(source, contents.file)}
    if contents.base:
        facts["base"] = _model(contents.base)
    if contents.run:
        facts["run"] = _companions(contents.run)
    with contextlib.suppress(StartupError):  # a converted checkpoint's own config settles it
        if (tokenizer := find_tokenizer(contents, contents.config)) and tokenizer != source:
            facts["tokenizer"] = _companions(tokenizer)
    revisions = source.json("endpoint_config.json").get("revisions") or {}
    for role, key in table.get("base_models", {}).items():
        if source.revision is None and (bundled := source.file(role)).is_dir():
            facts[role] = _model(ModelFiles.open(str(bundled)))
        elif name := contents.config.get(key):
            facts[role] = _model(ModelFiles.open(name, revisions.get(name)))
    return facts


def _companions(source: "ModelFiles") -> dict[str, str]:
    from shared.checkpoints.tokenizer_search import TOKENIZER_FILES

    return {
        name: _hash(source.file(name)) for name in source.find("*config.json", *TOKENIZER_FILES)
    }


def _model(source: "ModelFiles", chosen: str = "") -> dict[str, Any]:
    found = filter(None, (source.find_weights(*patterns) for patterns in _FORMATS))
    names = {*([chosen] if chosen else next(found, ())), *source.find_weights(*_ADAPTERS)}
    hashes = [_hash(file) for file in _at_hand(source, sorted(names))]
    if not names:
        folder = source.file("config.json").parent
        hashes = [_hash(file) for pattern in _GRAPHS for file in sorted(folder.glob(pattern))]
    if not hashes:
        raise StartupError(f"The weights of {source} are not where they were loaded from")
    return {"tensors": hashes, "companions": _companions(source)}


def _at_hand(source: "ModelFiles", names: list[str]) -> Iterator[Path]:
    """Of a Hub repo's weights, those that the loader has fetched."""
    for name in names:
        if source.revision is None:
            yield source.file(name)
        else:
            from huggingface_hub import try_to_load_from_cache

            path = source.prefix + name
            cached = try_to_load_from_cache(source.root, path, revision=source.revision)
            if isinstance(cached, str):
                yield Path(cached)
