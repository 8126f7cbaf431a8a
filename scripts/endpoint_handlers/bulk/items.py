"""A table's cell, or a Python value, as what the model is asked."""

import io
import os
import unicodedata
from collections.abc import Mapping
from typing import Any

from endpoint_handlers.bulk.blocks import BLOCK_SIZE, InputItem
from endpoint_handlers.sources import Source

PAIR = "text_pair"
RECORDING_COLUMNS = ("audio", "path", "file", "file_name")  # tried in this order

_UNKNOWN_SIZE = BLOCK_SIZE // 4  # asking a store for each size would take a request
_NOT_A_RECORDING = "It is not a path, a file's bytes or an audio value"


def _clean(text: str) -> str:
    """Texts that look the same get the same result."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    return text.strip()


def text_item(
    source: str, place: int | str, cell: Any, second: Any, problem: str | None, *, verbatim: bool
) -> InputItem:
    if isinstance(cell, dict | list) or isinstance(second, dict | list):
        problem = "Its text is a JSON list or object, not a string"
    prepare = str if verbatim else _clean
    text = "" if cell is None else prepare(str(cell))
    other = "" if second is None else prepare(str(second))
    content = {"text": text, PAIR: other} if text and other else text or None
    return InputItem(source, place, content, len(text) + len(other), problem)


def file_item(source: str, place: int | str, file: Source) -> InputItem:
    if file.path is None:
        return InputItem(source, place, file, _UNKNOWN_SIZE)
    if not os.path.isfile(file.path):
        return InputItem(source, place, file.path, problem=f"There is no file {str(file)[:200]!r}")
    return InputItem(source, place, file.path, file.path.stat().st_size)


def _as_wav(samples: Any, rate: int) -> bytes:
    """A file is the one form that every model, endpoint and cache takes."""
    import numpy as np
    from scipy.io import wavfile

    frames = np.asarray(samples)
    if frames.ndim not in (1, 2) or frames.dtype.kind not in "fiu":
        raise ValueError
    if frames.ndim == 2 and frames.shape[0] < frames.shape[1]:
        frames = frames.T
    is_pcm = frames.dtype in (np.uint8, np.int16, np.int32)
    wavfile.write(stream := io.BytesIO(), rate, frames if is_pcm else frames.astype(np.float32))
    return stream.getvalue()


def recording_item(source: str, place: int | str, cell: Any, table: Source | None) -> InputItem:
    """`table` is the file that the cell is in, where a relative path starts."""
    cell = getattr(cell, "_hf_encoded", cell)  # what `datasets` made its decoder from
    if isinstance(cell, Mapping) and cell.get("array") is not None:
        try:
            cell = _as_wav(cell["array"], int(cell["sampling_rate"]))
        except Exception:
            problem = "Its `array` and `sampling_rate` are not samples and their rate"
            return InputItem(source, place, None, problem=problem)
    elif isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:
        cell = cell.get("path") if cell.get("bytes") is None else cell["bytes"]
    if isinstance(cell, bytes | bytearray | memoryview):
        return InputItem(source, place, bytes(cell), len(cell))
    if not isinstance(cell, str | os.PathLike | None):
        return InputItem(source, place, None, problem=_NOT_A_RECORDING)
    if not (name := os.fspath(cell or "").strip()):
        return InputItem(source, place, None)
    name = os.path.expanduser(name.removeprefix("file://"))
    return file_item(source, place, (table.beside(name) if table else Source(name)).absolute())
