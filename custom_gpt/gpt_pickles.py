"""Read the pickles that trainers save, without running anything in them."""

import pickle
import pickletools
import re
import tarfile
import zipfile
from pathlib import Path
from typing import Any, NoReturn

import torch

from shared.errors import StartupError


def _refusal(file: Path, name: str) -> StartupError:
    return StartupError(
        f"{file} would run code ({name}) when unpickled, so it is refused. "
        "Save it again with only tensors and plain values"
    )


def read_torch_file(file: Path) -> Any:
    """What torch.save wrote. Tensors are mapped, so an optimizer's state is never read."""
    try:
        archive = zipfile.is_zipfile(file)
        if not archive:
            _check_old_format(file)
        with torch.serialization.safe_globals(_config_stand_ins(file) if archive else []):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=archive)
    except StartupError:
        raise
    except Exception as error:
        # Torch's own message advises turning the protection off.
        if called := re.search(r"GLOBAL (\S+)", str(error)):
            raise _refusal(file, called[1]) from None
        detail = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise StartupError(f"{file} is cut off or damaged: {detail or repr(error)}") from None


def _check_old_format(file: Path) -> None:
    with file.open("rb") as content:
        start = content.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise StartupError(f"{file} is a Git LFS pointer: run `git lfs pull` to get the weights")
    # Before 2.6, torch unpickles a tar archive freely even when asked for weights only.
    if not start.startswith(pickle.PROTO) or tarfile.is_tarfile(file):
        raise StartupError(f"{file} is cut off, or torch.save did not write it")


def _config_stand_ins(file: Path) -> list[Any]:
    """An empty class for each pickled config class. Loading only fills in its attributes."""
    with zipfile.ZipFile(file) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "constants.pkl" in members:
            raise _refusal(file, "TorchScript")
        operations = pickletools.genops(archive.read(members["data.pkl"]))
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
