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
from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.audio.inputs import AudioLimits, read_audio
from shared.errors import RequestError
from shared.speech.live.stream import G711_RATE, PCM, AudioFormat

_MESSAGE_SECONDS = 0.04
# What a microphone recorded while the command started is sent at once. A file that is piped in
# is slowed to its real pace after this much, or it would fill the server's buffer.
_PIPE_LEAD_SECONDS = 10
_NO_LIMITS = AudioLimits(sys.maxsize, sys.maxsize)
_FILE_SIGNATURES = (b"RIFF", b"OggS", b"fLaC", b"ID3", b"\x1aE\xdf\xa3")


@dataclass(frozen=True)
class Source:
    format: AudioFormat
    blocks: Iterable[bytes]
    lead_seconds: float = 0  # how far ahead of the clock it may be sent

    def describe(self) -> dict[str, Any]:
        return {"type": self.format.type, "rate": self.format.rate}

    def paced(self) -> Iterator[bytes]:
        """Short messages, each once its audio would have been spoken."""
        second = self.format.rate * self.format.sample_bytes
        size, due = max(1, round(second * _MESSAGE_SECONDS)), time.monotonic() - self.lead_seconds
        for block in self.blocks:
            for start in range(0, len(block), size):
                message = block[start : start + size]
                due += len(message) / second
                time.sleep(max(0.0, due - time.monotonic()))
                yield message


def to_pcm(samples: Samples) -> bytes:
    return bytes(np.clip(np.rint(samples * 32768), -32768, 32767).astype("<i2").tobytes())


def recording(file: Path) -> Source:
    try:
        (audio,) = read_audio(file.read_bytes(), _NO_LIMITS)
    except RequestError as error:
        raise Failure(f"{file}: {error}. Raw audio goes on standard input.") from None
    return Source(AudioFormat(PCM, SAMPLE_RATE), map(to_pcm, audio.blocks()))


def standard_input(kind: str, rate: int) -> Source:
    if sys.stdin.isatty():
        raise Failure("Name a FILE, or pipe raw audio to standard input.")

    def blocks() -> Iterator[bytes]:
        # Unbuffered, since Python cannot exit while a thread waits in a buffered read.
        read = functools.partial(os.read, sys.stdin.fileno(), 65_536)
        if (first := read()).startswith(_FILE_SIGNATURES):
            raise Failure("Standard input holds an audio file, not raw samples. Give it as FILE.")
        yield first
        yield from iter(read, b"")

    audio_format = AudioFormat(f"audio/{kind}", rate if kind == "pcm" else G711_RATE)
    return Source(audio_format, blocks(), _PIPE_LEAD_SECONDS)
