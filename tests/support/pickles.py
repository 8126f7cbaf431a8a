"""Pickled checkpoints, good and bad."""

import json
import os
import shutil

import torch
from safetensors.torch import load_file


class MakesFolder:
    """Unpickling it freely makes a folder, which shows that code has run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def pickled_copy(source, target, shards=1):
    """A checkpoint's folder, with pytorch_model.bin in place of model.safetensors."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
    tensors = load_file(source / "model.safetensors")
    if shards == 1:
        torch.save(tensors, target / "pytorch_model.bin")
        return target
    files = [f"pytorch_model-{number + 1:05}-of-{shards:05}.bin" for number in range(shards)]
    weight_map = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        torch.save({n: t for n, t in tensors.items() if weight_map[n] == file}, target / file)
    index = {"metadata": {}, "weight_map": weight_map}
    (target / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    return target
