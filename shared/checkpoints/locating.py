"""Find a checkpoint on disk, or fetch it from the Hub."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from shared.errors import StartupError

WEIGHTS = ("model.safetensors*", "pytorch_model.bin*")  # whole, or the index of shards
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_SAFETENSORS = ["model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors"]
_PICKLES = ["pytorch_model.bin", "pytorch_model-*-of-*.bin", "ckpt.pt", "model_*.pt", "meta.pkl"]


@contextlib.contextmanager
def asking_the_hub(repo: str) -> Iterator[None]:
    """Refuse a name that cannot be a repo's, and explain any failure inside the block."""
    # An endpoint's weights are local, and it starts sooner without importing huggingface_hub.
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise StartupError(f"{repo} is neither a folder nor a Hub repo id") from None
    try:
        yield
    except Exception as error:
        message = f"{repo} is not a folder, and the Hub did not give it: {error}"
        raise StartupError(message) from error


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A local path as it is, or a Hub repo's configs, tokenizer and one format of weights."""
    name = os.fspath(source)
    if os.path.exists(name or "."):
        return Path(os.path.abspath(name))
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    with asking_the_hub(name):
        try:
            return _download(name, revision)
        except LocalEntryNotFoundError:
            # A mirror can name a newer commit than it holds. Take the one whose files it serves.
            config = hf_hub_download(name, "config.json", revision=revision)
            return _download(name, Path(config).parent.name)


def _download(repo: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    download = functools.partial(snapshot_download, repo, revision=revision, ignore_patterns="*/*")
    folder = Path(download(allow_patterns=_SMALL_FILES + _SAFETENSORS))
    if not any(folder.glob("model*.safetensors")):
        download(allow_patterns=_PICKLES)
    return folder
