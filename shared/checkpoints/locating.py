"""Find a checkpoint on disk, or fetch it from the Hub."""

import functools
import os
from pathlib import Path

from shared.errors import StartupError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_SAFETENSORS = ["model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors"]
_PICKLES = ["pytorch_model.bin", "pytorch_model-*-of-*.bin", "ckpt.pt", "model_*.pt", "meta.pkl"]


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A local path as it is, or a Hub repo's configs, tokenizer and one format of weights."""
    name = os.fspath(source)
    if os.path.exists(name or "."):
        return Path(os.path.abspath(name))
    # An endpoint's weights are local, and it starts sooner without these imports.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        raise StartupError(f"{name} is neither a folder nor a Hub repo id") from None
    try:
        try:
            return _download(name, revision)
        except LocalEntryNotFoundError:
            # A mirror can name a newer commit than it holds. Take the one whose files it serves.
            config = hf_hub_download(name, "config.json", revision=revision)
            return _download(name, Path(config).parent.name)
    except Exception as error:
        raise StartupError(
            f"{name} is not a folder, and the Hub did not give it: {error}"
        ) from error


def _download(repo: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    download = functools.partial(snapshot_download, repo, revision=revision, ignore_patterns="*/*")
    folder = Path(download(allow_patterns=_SMALL_FILES + _SAFETENSORS))
    if not any(folder.glob("model*.safetensors")):
        download(allow_patterns=_PICKLES)
    return folder
