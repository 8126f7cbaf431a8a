"""A folder, a lone file or a Hub repo, as a list of files that are fetched one at a time."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from shared.checkpoints.json_files import read_json
from shared.checkpoints.locating import asking_the_hub
from shared.errors import StartupError

# What only resuming a run needs. It is several times the size of the weights.
_TRAINING_STATE = (
    *("optim*.pt", "optimizer*", "scheduler.*", "scaler.pt", "rng_state*", "training_args.*"),
    *("state_*.bin", "*_debug_state.bin", "gpt2_tokenizer.bin"),  # llm.c's
)
_HEAD_BYTES = 2**20


def matching(names: Iterable[str], *patterns: str) -> list[str]:
    return sorted(name for name in names if any(fnmatchcase(name, one) for one in patterns))


@dataclass(frozen=True)
class ModelFiles:
    """One folder's files. Nothing is downloaded or read until it is asked for."""

    root: str  # an absolute path, or a Hub id
    paths: frozenset[str]  # below the root
    revision: str | None = None  # only a Hub repo has one
    prefix: str = ""  # the sub-folder, with its slash
    lone_file: str | None = None  # the weights, where the user named a file

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "ModelFiles":
        if not os.path.exists(name or "."):
            return _on_the_hub(name, revision)
        path = Path(os.path.abspath(name))
        folder = path if path.is_dir() else path.parent
        found = (*folder.glob("*"), *folder.glob("*checkpoint*/*"))
        paths = frozenset(file.relative_to(folder).as_posix() for file in found if file.is_file())
        return cls(str(folder), paths, lone_file=None if path.is_dir() else path.name)

    def __str__(self) -> str:
        return f"{self.root}/{self.prefix}{self.lone_file or ''}".rstrip("/")

    @property
    def names(self) -> list[str]:
        """The files directly in this folder, without the state of a training run."""
        own = (path[len(self.prefix) :] for path in self.paths if path.startswith(self.prefix))
        names = [name for name in own if "/" not in name]
        return sorted({*names} - {*matching(names, *_TRAINING_STATE)})

    def find(self, *patterns: str) -> list[str]:
        return matching(self.names, *patterns)

    def find_weights(self, *patterns: str) -> list[str]:
        """As `find`, except that the file that the user named is the only candidate."""
        return matching([self.lone_file] if self.lone_file else self.names, *patterns)

    def inside(self, folder: str) -> "ModelFiles":
        return replace(self, prefix=f"{folder}/")

    def file(self, name: str) -> Path:
        if self.revision is None:
            return Path(self.root, self.prefix, name)
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.root, self.prefix + name, revision=self.revision))
        except Exception as error:
            raise StartupError(f"The Hub did not give {self}/{name}: {error}") from error

    def json(self, name: str) -> dict[str, Any]:
        """Empty where there is no such file."""
        return read_json(self.file(name)) if name in self.names else {}

    def head(self, name: str) -> bytes:
        """A local file's start, where every format keeps its magic number and tensor names."""
        if self.revision is not None:
            return b""
        with self.file(name).open("rb") as content:
            return content.read(_HEAD_BYTES)


def _on_the_hub(repo: str, revision: str | None) -> ModelFiles:
    from huggingface_hub import list_repo_files, model_info

    with asking_the_hub(repo):
        try:
            commit = str(model_info(repo, revision=revision).sha)
            return ModelFiles(repo, frozenset(list_repo_files(repo, revision=commit)), commit)
        except Exception:
            if cached := _cached_snapshot(repo, revision):
                return ModelFiles(repo, ModelFiles.open(str(cached)).paths, cached.name)
            raise


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """Offline, or behind a mirror that names a newer commit than it holds."""
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "adapter_config.json"):
        with contextlib.suppress(Exception):
            return Path(hf_hub_download(repo, name, revision=revision)).parent
    return None
