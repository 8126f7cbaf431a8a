"""Read the pickles that trainers save, without running anything in them."""

import pickle
import pickletools
import re
import tarfile
import zipfile
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.torch_version import TorchVersion

from shared.errors import StartupError

_FIRST_SAFE_TORCH = "2.6"
_ZIP_START = b"PK\x03\x04"  # how torch itself tells its two formats apart


def _refusal(file: Path, name: str) -> StartupError:
    return StartupError(
        f"{file} would run code ({name}) when unpickled, so it is refused. "
        "Save it again with only tensors and plain values"
    )


def guard(file: Path) -> bool:
    """Refuse a file that this torch cannot read safely. True if it is a zip archive.

    Call this before anything gives the file to torch.load. Before 2.6, a crafted file can run
    code even when torch is asked for weights only, so there every pickle is refused.
    """
    try:
        with file.open("rb") as content:
            start = content.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise StartupError(f"{file} is a Git LFS pointer: run `git lfs pull` for the weights")
        if archive := start.startswith(_ZIP_START):
            with zipfile.ZipFile(file) as opened:
                if "constants.pkl" in _members(opened):
                    raise _refusal(file, "TorchScript")
        elif not start.startswith(pickle.PROTO) or tarfile.is_tarfile(file):
            raise StartupError(f"{file} is cut off, or torch.save did not write it")
    except OSError as error:
        raise StartupError(f"{file} cannot be read: {error}") from error
    except zipfile.BadZipFile as error:
        raise StartupError(f"{file} is cut off or damaged: {error}") from None
    if TorchVersion(torch.__version__) < _FIRST_SAFE_TORCH:
        raise StartupError(
            f"{file} is a pickle, which could run code when torch {torch.__version__} reads it, so "
            f"it is refused. Convert it to safetensors on a machine with torch {_FIRST_SAFE_TORCH} "
            "or newer. `endpoint-handlers publish MODEL --repo REPO` converts what a repo holds. "
            "For a folder or an adapter, add `--weights SOURCE`, or use `endpoint-handlers stage`"
        )
    return archive


def _members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Each member's full name, by its name inside the archive's one folder."""
    return {name.partition("/")[2]: name for name in archive.namelist()}


def read_torch_file(file: Path) -> Any:
    """What torch.save wrote. Tensors are mapped, so an optimizer's state is never read."""
    archive = guard(file)
    try:
        with torch.serialization.safe_globals(_config_stand_ins(file) if archive else []):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=archive)
    except Exception as error:
        # Torch's own message advises turning the protection off.
        if called := re.search(r"GLOBAL (\S+)", str(error)):
            raise _refusal(file, called[1]) from None
        detail = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise StartupError(f"{file} is cut off or damaged: {detail or repr(error)}") from None


def read_state_dict(file: Path) -> dict[str, torch.Tensor]:
    saved = read_torch_file(file)
    if not isinstance(saved, dict) or not all(map(torch.is_tensor, saved.values())):
        raise StartupError(f"{file} is not a state dict: it must hold named tensors only")
    return saved


def _config_stand_ins(file: Path) -> list[Any]:
    """An empty class for each pickled config class. Loading only fills in its attributes."""
    with zipfile.ZipFile(file) as archive:
        operations = pickletools.genops(archive.read(_members(archive)["data.pkl"]))
    classes = {str(argument) for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    pairs = (name.rsplit(" ", 1) for name in classes if name.endswith("Config"))
    return [type(name, (), {"__module__": module}) for module, name in pairs]


def read_plain_pickle(file: Path) -> Any:
    """A pickle of plain values, such as nanoGPT's meta.pkl."""

    class PlainValues(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> NoReturn:
            raise _refusal(file, f"{module}.{name}")

    try:
        with file.open("rb") as content:
            return PlainValues(content).load()
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{file} is cut off or damaged: {error}") from error
