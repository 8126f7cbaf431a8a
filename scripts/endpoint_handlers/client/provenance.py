"""What a local model is made of, so that a run is not resumed with another."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from endpoint_handlers.console import Failure
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.files import File, digests
from endpoint_handlers.project.folders import list_files
from endpoint_handlers.project.weights import (
    Listed,
    find_weights,
    select,
    tensor_files,
    weight_like,
)

_CONFIGS = ("config.json", "adapter_config.json", "endpoint_config.json")
# Where an adapter's config, and tiny-audio's, name the models that the weights are added to.
_BASE_KEYS = ("base_model_name_or_path", "audio_model_id", "text_model_id")
_SETTINGS_WITH_FILES = ("TOKENIZER", "SEGMENTATION_MODEL", "SPEAKER_MODEL")


def _hashes(files: Mapping[str, File]) -> dict[str, str | None]:
    return {name: digest.sha256 for name, digest in digests(files).items()}


def _model_files(folder: Path) -> dict[str, File]:
    names = [file.name for file in folder.iterdir() if file.is_file()]
    return {name: folder / name for name in select(names)}


def _local_identity(source: str) -> Any:
    """None for what is not on this machine."""
    if not os.path.exists(path := Path(source).expanduser()):
        return None
    return _hashes(_model_files(path) if path.is_dir() else {path.name: path})


def _configs(files: Mapping[str, File]) -> Iterator[dict[str, Any]]:
    for name in files:
        if Path(name).name in _CONFIGS:
            with contextlib.suppress(Failure, ValueError):  # the handler says what is wrong
                config = json.loads(hub_client.download(files[name]).read_bytes())
                if isinstance(config, dict):
                    yield config


def _base_models(files: Mapping[str, File]) -> dict[str, Any]:
    configs = list(_configs(files))
    pinned = {name for config in configs for name in config.get("revisions") or ()}
    bases = {}
    for config in configs:
        for name in map(str, filter(None, map(config.get, _BASE_KEYS))):
            bases[name] = _local_identity(name)
            if bases[name] is None and not (name in pinned or config.get("revision")):
                with contextlib.suppress(Failure):  # a bundled base needs no Hub
                    bases[name] = find_weights(name, cache_ok=True).credit.revision
    return bases


def describe_weights(source: str, listed: Listed = ()) -> dict[str, Any]:
    """The Hub commit or the files' hashes, of the weights and of all that is loaded with them."""
    found = find_weights(source, cache_ok=True)
    facts: dict[str, Any] = {"weights": found.credit.revision or _hashes(found.files)}
    files = found.files
    if os.path.isfile(found.source):
        files = _model_files(Path(found.source).parent)
        companions = files.keys() - {*tensor_files(files)}
        facts["companions"] = _hashes({name: files[name] for name in companions})
    if listed and not found.credit.revision:
        extra = find_weights(source, listed).files.items()
        facts["listed_files"] = _hashes({name: file for name, file in extra if name not in files})
    if os.path.isdir(found.source) and not tensor_files(found.files):  # a sub-folder has them
        below = list_files(Path(found.source))
        facts["checkpoints"] = _hashes({n: below[n] for n in weight_like(below) if n not in files})
    facts["base_models"] = _base_models(files)
    for name in filter(os.environ.get, _SETTINGS_WITH_FILES):
        facts[name] = _local_identity(os.environ[name].strip())
    return facts
