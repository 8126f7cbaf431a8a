"""`python -m shared.checkpoints.conversion FOLDER PICKLE...`: turn pickles into safetensors."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from shared.checkpoints.json_files import read_json
from shared.checkpoints.pickles import read_state_dict
from shared.checkpoints.writing import save_model, save_shard
from shared.errors import StartupError

_PICKLE_INDEX = "pytorch_model.bin.index.json"
_ADAPTER = "adapter_model.bin"


def _read_in_turn(files: Iterable[Path]) -> Iterator[dict[str, torch.Tensor]]:
    """Each file is removed once its tensors are saved, so the disk never holds two whole copies."""
    for file in files:
        yield read_state_dict(file)
        file.unlink()


def convert_pickles(folder: Path, names: Sequence[str]) -> None:
    """`names` may have an adapter, and one file or the shards of one checkpoint."""
    if _ADAPTER in names:
        save_shard(read_state_dict(folder / _ADAPTER), folder / "adapter_model.safetensors")
        (folder / _ADAPTER).unlink()
    if model := [name for name in names if name != _ADAPTER]:
        _convert_model(folder, model)


def _convert_model(folder: Path, names: Sequence[str]) -> None:
    index = folder / _PICKLE_INDEX
    sharded = index.exists() and "-of-" in names[0]
    if sharded and (shards := set(read_json(index).get("weight_map", {}).values())):
        if missing := sorted(shards - {*names}):
            raise StartupError(f"{missing[0]} is in {_PICKLE_INDEX}, but missing")
        for earlier in {*names} - shards:  # left by a checkpoint with more shards, or fewer
            (folder / earlier).unlink()
        names = sorted(shards)
    if len(names) > 1 and not index.exists():
        raise StartupError(f"{', '.join(names)} come with no {_PICKLE_INDEX}. Add it, or keep one")
    save_model(_read_in_turn(folder / name for name in sorted(names)), folder)
    index.unlink(missing_ok=True)


if __name__ == "__main__":
    try:
        convert_pickles(Path(sys.argv[1]), sys.argv[2:])
    except (OSError, StartupError) as error:
        sys.exit(str(error))
