"""From a client's raw bytes to frames of 16 kHz audio, each with its probability of speech."""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
import soxr

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.audio.levels import leveled
from shared.audio.silero import FRAME, Listener

PCM, PCM_RATE = "audio/pcm", 24_000
G711_CODECS, G711_RATE = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}, 8000

# The detector always takes this many samples in a call. Its rounding depends on that number, and
# must not depend on how the client divides the audio into messages. A call costs
# about the same for one frame as for four.
_BLOCK = 4 * FRAME
_LEVEL_BLOCKS = 32  # the loudest of the last 4 s sets the gain, so a quiet microphone is heard
_FULL_SCALE = np.float32(32768)

Frame = tuple[Samples, float]


@dataclass(frozen=True)
class AudioFormat:
    type: str = PCM
    rate: int = PCM_RATE

    @property
    def sample_bytes(self) -> int:
        return 2 if self.type == PCM else 1

    def decode(self, content: bytes) -> Samples:
        if self.type == PCM:
            return np.frombuffer(content, "<i2") / _FULL_SCALE
        return _g711_table(G711_CODECS[self.type])[np.frombuffer(content, np.uint8)]


@functools.cache
def _g711_table(codec: str) -> Samples:
    """The sample that each byte stands for."""
    decoder: Any = av.CodecContext.create(codec, "r")
    decoder.sample_rate, decoder.layout = G711_RATE, "mono"
    (frame,) = decoder.decode(av.Packet(bytes(range(256))))
    return frame.to_ndarray().ravel() / _FULL_SCALE


class AudioStream:
    def __init__(self, detector: Any, audio_format: AudioFormat) -> None:
        self._listener = Listener(detector)
        self._peaks: deque[float] = deque(maxlen=_LEVEL_BLOCKS)
        self._held: Samples = np.zeros(0, np.float32)  # less than a block
        self._odd_byte = b""
        self._start(audio_format)

    def _start(self, audio_format: AudioFormat) -> None:
        self.format = audio_format
        self._resampler = soxr.ResampleStream(audio_format.rate, SAMPLE_RATE, 1, dtype="float32")

    def append(self, content: bytes) -> Iterator[Frame]:
        content = self._odd_byte + content
        whole = len(content) - len(content) % self.format.sample_bytes
        self._odd_byte = content[whole:]
        self._resample(self.format.decode(content[:whole]))
        while len(self._held) >= _BLOCK:
            yield from self._listen()

    def flush(self) -> Iterator[Frame]:
        """All that is held back, except half a sample. The last frame may be short."""
        self._restart(self.format)
        while len(self._held):
            yield from self._listen()

    def reset(self, audio_format: AudioFormat) -> None:
        """The next byte begins a sample in this format."""
        self._restart(audio_format)
        self._odd_byte = b""

    def _restart(self, audio_format: AudioFormat) -> None:
        self._resample(np.zeros(0, np.float32), last=True)
        self._start(audio_format)

    def _resample(self, samples: Samples, *, last: bool = False) -> None:
        self._held = np.concatenate([self._held, self._resampler.resample_chunk(samples, last)])

    def _listen(self) -> Iterator[Frame]:
        block, self._held = self._held[:_BLOCK], self._held[_BLOCK:]
        self._peaks.append(float(np.abs(block).max()))
        # With the recent peak as one more sample, the block gets the gain of those seconds.
        with_peak = leveled(np.append(block, np.float32(max(self._peaks))))
        for number, voice in enumerate(self._listener.listen(with_peak[:-1]).tolist()):
            yield block[number * FRAME : (number + 1) * FRAME], voice
