"""Raw audio to send: a recording's, or standard input's."""

import functools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from endpoint_handlers.console import Failure
from endpoint_handlers.project.folders import project_root

_MESSAGE_SECONDS = 0.04
# What a microphone recorded while the command started is sent at once. A file that is piped in
# is slowed to its real pace after this much, or it would fill the server's buffer.
_PIPE_LEAD_SECONDS = 10
_TELEPHONE_RATE = 8000
_FILE_SIGNATURES = (b"RIFF", b"OggS", b"fLaC", b"ID3", b"\x1aE\xdf\xa3")


@dataclass(frozen=True)
class AudioSource:
    format: str  # pcm, pcmu or pcma
    rate: int
    blocks: Iterable[bytes]
    lead_seconds: float = 0  # how far ahead of the clock it may be sent

    @property
    def sample_bytes(self) -> int:
        return 2 if self.format == "pcm" else 1

    @property
    def bytes_a_second(self) -> int:
        return self.rate * self.sample_bytes

    def describe(self) -> dict[str, Any]:
        return {"type": f"audio/{self.format}", "rate": self.rate}

    def paced(self) -> Iterator[bytes]:
        """Short messages, each once its audio would have been spoken."""
        second = self.bytes_a_second
        size, due = max(1, round(second * _MESSAGE_SECONDS)), time.monotonic() - self.lead_seconds
        for block in self.blocks:
            for start in range(0, len(block), size):
                message = block[start : start + size]
                due += len(message) / second
                time.sleep(max(0.0, due - time.monotonic()))
                yield message


def to_pcm(samples: np.ndarray) -> bytes:
    return bytes(np.clip(np.rint(samples * 32768), -32768, 32767).astype("<i2").tobytes())


def recording(file: Path) -> AudioSource:
    sys.path.insert(0, str(project_root()))  # shared/ is not installed as a package
    from shared.audio import SAMPLE_RATE
    from shared.audio.inputs import AudioLimits, read_audio
    from shared.errors import RequestError

    try:
        (audio,) = read_audio(file.read_bytes(), AudioLimits(sys.maxsize, sys.maxsize))
    except RequestError as error:
        raise Failure(f"{file}: {error}. Raw audio goes on standard input.") from None
    return AudioSource("pcm", SAMPLE_RATE, map(to_pcm, audio.blocks()))


def standard_input(kind: str, rate: int) -> AudioSource:
    if sys.stdin.isatty():
        raise Failure("Name a FILE, or pipe raw audio to standard input.")

    def blocks() -> Iterator[bytes]:
        # Unbuffered, since Python cannot exit while a thread waits in a buffered read.
        read = functools.partial(os.read, sys.stdin.fileno(), 65_536)
        if (first := read()).startswith(_FILE_SIGNATURES):
            raise Failure("Standard input holds an audio file, not raw samples. Give it as FILE.")
        yield first
        yield from iter(read, b"")

    return AudioSource(
        kind, rate if kind == "pcm" else _TELEPHONE_RATE, blocks(), _PIPE_LEAD_SECONDS
    )
