"""Read llm.c's GPT-2 file: a header of 256 integers, and then every tensor, end to end."""

import functools
import math
import struct
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from shared.checkpoints.contents import LLM_C_MAGIC
from shared.checkpoints.tensors import Converted, Tensors
from shared.errors import StartupError

_HEADER_BYTES = 1024
_DTYPES = {1: torch.float32, 3: torch.float32, 5: torch.bfloat16}  # by the format's version
_FIRST_PADDED_VERSION = 3


def _layout(
    rows: int, block: int, layers: int, width: int
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Names and shapes in the file's order. Each tensor comes for every layer before the next."""
    yield "wte.weight", (rows, width)
    yield "wpe.weight", (block, width)
    parts = {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (4 * width, width),
        "mlp.c_proj": (width, 4 * width),
    }
    for part, shape in parts.items():
        yield from ((f"h.{number}.{part}.weight", shape) for number in range(layers))
        yield from ((f"h.{number}.{part}.bias", shape[:1]) for number in range(layers))
    yield from ((f"ln_f.{name}", (width,)) for name in ("weight", "bias"))


def _read(file: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with file.open("rb") as content:
        content.seek(offset)
        stored = bytearray(content.read(math.prod(shape) * dtype.itemsize))
    return torch.frombuffer(stored, dtype=dtype).view(shape)


def read_llm_c(file: Path) -> Converted:
    with file.open("rb") as content:
        header = content.read(_HEADER_BYTES).ljust(_HEADER_BYTES, b"\0")
    version, block, vocabulary, layers, heads, width, padded = struct.unpack_from("<7i", header, 4)
    if not header.startswith(LLM_C_MAGIC):
        raise StartupError(f"{file} is not a GPT-2 checkpoint of llm.c")
    if version not in _DTYPES:
        raise StartupError(
            f"{file} has version {version} of llm.c's format, and only float32 (1 and 3) and "
            "bfloat16 (5) are read. Export it again with today's llm.c"
        )
    rows = padded if version >= _FIRST_PADDED_VERSION else vocabulary
    if min(block, vocabulary, layers, heads, width) < 1 or rows < vocabulary or layers > 1024:
        raise StartupError(f"{file} is damaged: its header has impossible sizes")
    dtype, offset, readers = _DTYPES[version], _HEADER_BYTES, {}
    for name, shape in _layout(rows, block, layers, width):
        kept = (vocabulary, width) if name == "wte.weight" else shape  # the rest is padding
        readers[name] = functools.partial(_read, file, offset, kept, dtype)
        offset += math.prod(shape) * dtype.itemsize
    if (size := file.stat().st_size) != offset:
        raise StartupError(
            f"{file} is cut off or damaged: it has {size:,} bytes, and its header needs {offset:,}"
        )
    config = {"model_type": "custom_gpt", "vocab_size": vocabulary, "block_size": block}
    config |= {"n_layer": layers, "n_head": heads, "hidden_size": width, "gelu": "tanh"}
    return Converted(Tensors(str(file), readers), config)
