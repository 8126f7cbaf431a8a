"""Convert the formats that no endpoint reads, and write their tensors as safetensors."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from shared.checkpoints.adapters import read_adapter
from shared.checkpoints.contents import Contents
from shared.checkpoints.converted import Converted
from shared.checkpoints.llm_c import read_llm_c
from shared.checkpoints.openai_whisper import read_openai_whisper
from shared.checkpoints.tensors import Tensors

_SHARD_BYTES = 2 * 2**30  # so that a large model is never in memory whole


def convert(contents: Contents) -> Converted:
    if contents.format == "adapter":
        return read_adapter(contents)
    read = read_openai_whisper if contents.format == "openai" else read_llm_c
    return read(contents.source.file(contents.file))


def _shards(tensors: Tensors) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name in sorted(tensors.names):
        if size >= _SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        # safetensors refuses tensors that share memory, so each gets its own.
        shard[name] = tensors.reader(name)().clone(memory_format=torch.contiguous_format)
        size += shard[name].nbytes
    yield shard


def save_tensors(tensors: Tensors, out: Path) -> None:
    """Each keeps its own precision."""
    written, total_size = [], 0
    for number, shard in enumerate(_shards(tensors), 1):
        save_file(shard, out / f"{number}.part", {"format": "pt"})
        written.append(list(shard))
        total_size += sum(tensor.nbytes for tensor in shard.values())
    if len(written) == 1:
        (out / "1.part").rename(out / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(written, 1):
        file = f"model-{number:05}-of-{len(written):05}.safetensors"
        (out / f"{number}.part").rename(out / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    text = json.dumps(index, indent=2, sort_keys=True)
    (out / "model.safetensors.index.json").write_text(f"{text}\n", encoding="utf-8")
