"""Streams of real speech for the live benchmark, and clients that send them."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import soxr
from websockets.asyncio.client import connect

from bench.speech import Clip
from endpoint_handlers.live.client import append_event
from endpoint_handlers.live.sources import to_pcm
from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.audio.inputs import AudioLimits, read_audio
from shared.audio.silero import load_model
from shared.speech.live.stream import PCM_RATE, AudioFormat, AudioStream
from shared.speech.live.turns import Cut, Started, TurnDetection, Turns

PAUSE_SECONDS = 1.0  # after each clip
_MESSAGE_SECONDS = 0.04
_MESSAGE_BYTES = round(2 * PCM_RATE * _MESSAGE_SECONDS)


@dataclass(frozen=True)
class Turn:
    """Times are seconds of the stream. A turn that was cut in mid-speech has no `speech_end`."""

    samples: Samples
    speech_start: float
    speech_end: float | None
    ready: float  # when its end can be known


@dataclass
class Heard:
    texts: list[str] = field(default_factory=list)
    final_times: list[float] = field(default_factory=list)
    first_word_times: dict[int, float] = field(default_factory=dict)  # by the turn's number


class Stream:
    def __init__(self, clips: Sequence[Clip], lead_seconds: float = 0) -> None:
        parts = [np.zeros(round(lead_seconds * SAMPLE_RATE), np.float32)]
        for clip in clips:
            parts += read_audio(clip.file.read_bytes(), AudioLimits())[0].blocks()
            parts.append(np.zeros(round(PAUSE_SECONDS * SAMPLE_RATE), np.float32))
        self.reference = " ".join(clip.text for clip in clips)
        self._content = to_pcm(soxr.resample(np.concatenate(parts), SAMPLE_RATE, PCM_RATE))
        starts = range(0, len(self._content), _MESSAGE_BYTES)
        self._messages = [append_event(self._content[at : at + _MESSAGE_BYTES]) for at in starts]
        self.turns = self._find_turns()

    def _find_turns(self) -> list[Turn]:
        """Those that the server will find, so that the peer is given the very same."""
        detection, found, start = TurnDetection(), [], 0.0
        turns = Turns(detection)
        for frame, voice in AudioStream(load_model(), AudioFormat()).append(self._content):
            now = (turns.position + len(frame)) / SAMPLE_RATE
            for mark in turns.hear(frame, voice):
                if isinstance(mark, Started):
                    start = (mark.sample / SAMPLE_RATE) + detection.prefix_padding_ms / 1000
                elif isinstance(mark, Cut) and mark.chunk:
                    end = None if turns.speaking else now - detection.silence_duration_ms / 1000
                    found.append(Turn(mark.chunk.samples, start, end, now))
        return found

    async def speak(self, address: str, *, paced: bool = True) -> Heard:
        heard = Heard()
        async with connect(address, proxy=None, max_queue=None, ping_interval=None) as socket:
            await socket.recv()
            start = time.perf_counter()

            async def talk() -> None:
                for number, message in enumerate(self._messages, 1):
                    due = start + number * _MESSAGE_SECONDS * paced
                    await asyncio.sleep(due - time.perf_counter())
                    await socket.send(message)

            talking = asyncio.create_task(talk())
            while len(heard.texts) < len(self.turns):
                event: dict[str, Any] = json.loads(await socket.recv())
                kind, now = event["type"].rpartition(".")[2], time.perf_counter() - start
                if kind in ("error", "failed"):
                    raise SystemExit(f"The server answered {event}")
                if kind == "delta":
                    heard.first_word_times.setdefault(len(heard.texts), now)
                elif kind == "completed":
                    heard.texts.append(event["transcript"])
                    heard.final_times.append(now)
            talking.cancel()
        return heard


def speak_together(address: str, streams: Sequence[Stream], *, paced: bool = True) -> list[Heard]:
    async def everyone() -> list[Heard]:
        return await asyncio.gather(*(stream.speak(address, paced=paced) for stream in streams))

    return asyncio.run(everyone())
