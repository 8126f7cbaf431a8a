"""`python -m shared.checkpoints.conversion FOLDER PICKLE...`: turn pickles into safetensors."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from shared.checkpoints.json_files import read_json
from shared.checkpoints.pickles import read_state_dict
from shared.errors import StartupError

_PICKLE_INDEX = "pytorch_model.bin.index.json"
_ADAPTER = "adapter_model.bin"


def _convert(source: Path, target: Path) -> dict[str, int]:
    """Gives each tensor's size in bytes."""
    # safetensors refuses tensors that share memory, as tied weights do, so each gets its own.
    tensors = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in read_state_dict(source).items()
    }
    save_file(tensors, target, {"format": "pt"})
    source.unlink()
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def convert_pickles(folder: Path, names: Sequence[str]) -> None:
    """`names` may have an adapter, and one file or the shards of one checkpoint."""
    if _ADAPTER in names:
        _convert(folder / _ADAPTER, (folder / _ADAPTER).with_suffix(".safetensors"))
    if model := [name for name in names if name != _ADAPTER]:
        _convert_model(folder, model)


def _convert_model(folder: Path, names: Sequence[str]) -> None:
    """Shards are read one at a time."""
    index = folder / _PICKLE_INDEX
    sharded = index.exists() and "-of-" in names[0]
    if sharded and (shards := set(read_json(index).get("weight_map", {}).values())):
        if missing := sorted(shards - {*names}):
            raise StartupError(f"{missing[0]} is in {_PICKLE_INDEX}, but missing")
        for earlier in {*names} - shards:  # left by a checkpoint with more shards, or fewer
            (folder / earlier).unlink()
        names = sorted(shards)
    if len(names) == 1:
        _convert(folder / names[0], folder / "model.safetensors")
    elif index.exists():
        weight_map: dict[str, str] = {}
        total_size = 0
        for number, name in enumerate(sorted(names), 1):
            shard = f"model-{number:05}-of-{len(names):05}.safetensors"
            sizes = _convert(folder / name, folder / shard)
            weight_map |= dict.fromkeys(sizes, shard)
            total_size += sum(sizes.values())
        content = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        text = json.dumps(content, indent=2, sort_keys=True)
        (folder / "model.safetensors.index.json").write_text(f"{text}\n", encoding="utf-8")
    else:
        raise StartupError(f"{', '.join(names)} come with no {_PICKLE_INDEX}. Add it, or keep one")
    index.unlink(missing_ok=True)


if __name__ == "__main__":
    try:
        convert_pickles(Path(sys.argv[1]), sys.argv[2:])
    except (OSError, StartupError) as error:
        sys.exit(str(error))
