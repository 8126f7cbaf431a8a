"""The one entrance for audio: every form that a request's `inputs` may take."""

import binascii
import contextlib
import functools
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from shared import values
from shared.audio import SAMPLE_RATE, decode
from shared.audio.recordings import Recording, Source, read_recordings
from shared.errors import RequestError, TooLargeError
from shared.settings import MEBIBYTE, env_integer

SAMPLE_KEYS = ("raw", "array")

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BASE64_BLOCK = MEBIBYTE
_MOST_CHANNELS = 64


class InputFormatError(RequestError):
    def __init__(self) -> None:
        message = "Invalid input format. Expected base64 string or bytes"
        super().__init__(message, parameter="inputs")


class Base64Error(RequestError):
    def __init__(self) -> None:
        super().__init__("Invalid base64 encoded audio", parameter="inputs")


class FileTooLargeError(TooLargeError):
    def __init__(self, megabytes: int) -> None:
        super().__init__(f"File too large (max {megabytes}MB)", parameter="inputs")


@dataclass(frozen=True)
class AudioLimits:
    file_megabytes: int = 200
    seconds: int = 4 * 3600  # of all the clips in a request
    clips: int = 1024

    @classmethod
    def from_env(cls, file_megabytes: int = 200) -> "AudioLimits":
        return cls(
            env_integer("MAX_FILE_MB", file_megabytes),
            env_integer("MAX_AUDIO_SECONDS", cls.seconds),
            env_integer("MAX_CLIPS", cls.clips),
        )


def decode_base64(text: str | Iterable[str]) -> bytes:
    """Takes line breaks, the URL-safe alphabet, missing padding and a data: URI."""
    if isinstance(text, str) and len(text) <= _BASE64_BLOCK:
        with contextlib.suppress(ValueError):  # the usual form, as in each live message
            return binascii.a2b_base64(text, strict_mode=True)
    if isinstance(whole := text, str):  # a block at a time, since each step copies its input
        text = (whole[at : at + _BASE64_BLOCK] for at in range(0, len(whole), _BASE64_BLOCK))
    content, letters = io.BytesIO(), b""
    try:
        for number, block in enumerate(text):
            if not number and block.lstrip()[:5].lower() == "data:":
                block = block.rpartition(",")[2]
            letters += block.encode("ascii").translate(_URL_SAFE, delete=b" \t\r\n")
            unpadded = letters.rstrip(b"=")
            if b"=" in unpadded:
                raise Base64Error
            ready = len(unpadded) // 4 * 4
            content.write(binascii.a2b_base64(unpadded[:ready], strict_mode=True))
            letters = letters[ready : len(unpadded) + 1]  # one "=" is enough to mark the end
        letters = letters.rstrip(b"=")
        content.write(binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True))
    except (binascii.Error, UnicodeEncodeError):
        raise Base64Error from None
    return content.getvalue()


def _file_content(value: Any, megabytes: int) -> bytes:
    if isinstance(value, str):
        if len(value) > 2 * megabytes * MEBIBYTE:
            raise FileTooLargeError(megabytes)
        value = decode_base64(value)
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InputFormatError
    if len(value) > megabytes * MEBIBYTE:
        raise FileTooLargeError(megabytes)
    if not value:
        raise decode.EmptyAudioError
    return bytes(value)


def _refuse_non_numbers(items: Sequence[Any], depth: int = 0) -> None:
    """Before NumPy sees them: it would make room for the longest string in every place."""
    kinds = set(map(type, items))
    nested = kinds & {list, tuple}
    if kinds & {str, bytes, dict, type(None)} or (nested and depth > 1):
        raise InputFormatError
    for row in items if nested else ():
        _refuse_non_numbers(row if isinstance(row, list | tuple) else [row], depth + 1)


def _frames(value: Any) -> decode.Samples:
    """[frames, channels], from one channel or from several laid out either way."""
    _refuse_non_numbers([value])
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise InputFormatError from None
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
        raise InputFormatError
    if not array.size:
        raise decode.EmptyAudioError
    if array.ndim == 1:
        array = array[:, None]
    elif array.shape[0] < array.shape[1]:
        array = array.T
    if array.shape[1] > _MOST_CHANNELS:
        raise decode.AudioError(f"An array may have at most {_MOST_CHANNELS} channels")
    with np.errstate(over="ignore"):
        frames = array.astype(np.float32, copy=False)
    if array.dtype.kind != "f" and array.itemsize <= 4:  # PCM. JSON's integers are 64-bit
        half_range = 2.0 ** (8 * array.itemsize - 1)
        frames = frames / half_range - (array.dtype.kind == "u")
    return frames


def _source(clip: Any, megabytes: int) -> bytes | Source:
    if isinstance(clip, Mapping):
        samples = next((clip[key] for key in SAMPLE_KEYS if clip.get(key) is not None), None)
        if samples is None:
            return _file_content(clip.get("bytes"), megabytes)
        rate = values.to_integer(
            "sampling_rate", clip.get("sampling_rate"), decode.LOWEST_RATE, decode.HIGHEST_RATE
        )
        return functools.partial(decode.array_blocks, _frames(samples), rate)
    if isinstance(clip, list | tuple) or hasattr(clip, "__array__"):
        return functools.partial(decode.array_blocks, _frames(clip), SAMPLE_RATE)
    return _file_content(clip, megabytes)


def is_clip_list(inputs: Any) -> bool:
    """A list of numbers is one clip's samples. Any other list holds clips."""
    return isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], Real))


def read_audio(inputs: Any, limits: AudioLimits, track: int | None = None) -> list[Recording]:
    """One recording, or one for each clip of a list. A string is never opened as a path or URL."""
    clips = inputs if is_clip_list(inputs) else [inputs]
    if len(clips) > limits.clips:
        message = f"A request may hold at most {limits.clips} clips, got {len(clips)}"
        raise TooLargeError(message, parameter="inputs")
    sources = (_source(clip, limits.file_megabytes) for clip in clips)
    recordings: list[Recording] = []
    try:
        for recording in read_recordings(sources, limits.seconds, track):
            recordings.append(recording)
    except RequestError as error:
        if clips is inputs:
            error.args = (f"{error} (clip {len(recordings)} of the list, counting from 0)",)
        raise
    return recordings
