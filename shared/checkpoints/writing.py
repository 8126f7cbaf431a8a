"""Write tensors as transformers saves them: one safetensors file, or shards and their index."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from shared.checkpoints.json_files import write_json
from shared.checkpoints.tensors import Tensors

_SHARD_BYTES = 2 * 2**30  # so that a large model is never in memory whole


def in_shards(tensors: Tensors) -> Iterator[dict[str, Tensor]]:
    """Each tensor keeps its own precision."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name in sorted(tensors.names):
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensors.reader(name)()
        size += shard[name].nbytes
    yield shard


def save_shard(shard: dict[str, Tensor], file: Path) -> None:
    # safetensors refuses tensors that share memory, as tied weights do, so each gets its own.
    for name, tensor in shard.items():
        shard[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
    save_file(shard, file, {"format": "pt"})


def save_model(shards: Iterable[dict[str, Tensor]], out: Path) -> None:
    """Each shard is emptied once it is written, so that only one is in memory."""
    written, total_size = [], 0
    for number, shard in enumerate(shards, 1):
        save_shard(shard, out / f"{number}.part")  # its name will hold the number of shards
        written.append(list(shard))
        total_size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(written) == 1:
        (out / "1.part").rename(out / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(written, 1):
        file = f"model-{number:05}-of-{len(written):05}.safetensors"
        (out / f"{number}.part").rename(out / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(out / "model.safetensors.index.json", index)
