"""Live sessions for tests. Run as a script, it serves an engine that only describes its chunks."""

import base64
import contextlib
import io
import json
import os
import sys
import threading
import time
import zlib
from concurrent.futures import Future, InvalidStateError

import numpy as np
import soundfile
import soxr

from shared import cancellation
from shared.audio.inputs import AudioLimits
from shared.speech.engine import Abilities, Decoding, Passage, SpeechOptions
from shared.speech.pipeline import SpeechPipeline
from shared.stats import EngineStats
from support.audio import RATE
from support.handlers import ROOT

PCM_16K = {"type": "audio/pcm", "rate": RATE}
COMMIT, CLEAR = ({"type": f"input_audio_buffer.{name}"} for name in ("commit", "clear"))


def encoded(audio, kind="audio/pcm", rate=RATE):
    """By libsndfile, which shares no code with the server's decoding."""
    subtype = {"audio/pcm": "PCM_16", "audio/pcmu": "ULAW", "audio/pcma": "ALAW"}[kind]
    file = io.BytesIO()
    soundfile.write(file, soxr.resample(audio, RATE, rate), rate, subtype, "LITTLE", "RAW")
    return file.getvalue()


def append(content):
    content = encoded(content) if isinstance(content, np.ndarray) else content
    return {"type": "input_audio_buffer.append", "audio": base64.b64encode(content).decode()}


def update(**fields):
    session = {"type": "transcription", "audio": {"input": fields}}
    return {"type": "session.update", "session": session}


def kind(event):
    return event["type"].rpartition(".")[2]


def only(events, name):
    return [event for event in events if kind(event) == name]


def transcripts(events):
    return [event["transcript"] for event in only(events, "completed")]


def validated(event):
    """An event that OpenAI's own types accept, with no coercion."""
    from openai.types import realtime

    name = "".join(word.title() for word in event["type"].replace(".", "_").split("_"))
    model = getattr(realtime, "RealtimeErrorEvent" if name == "Error" else f"{name}Event")
    model.model_validate_json(json.dumps(event), strict=True)
    return event


def read_until(socket, name, count=1):
    events = []
    while len(only(events, name)) < count:
        events.append(validated(json.loads(socket.recv(120))))
    return events


def send(socket, *events):
    for event in events:
        socket.send(json.dumps(event))


@contextlib.contextmanager
def connected(server, query="", **options):
    """A session that takes 16 kHz PCM."""
    from websockets.sync.client import connect

    if key := server.http.headers.get("authorization"):
        options.setdefault("additional_headers", {"Authorization": key})
    address = f"ws://127.0.0.1:{server.port}/v1/realtime?{query}"
    with connect(address, **{"proxy": None, "close_timeout": 1} | options) as socket:
        send(socket, update(format=PCM_16K))
        read_until(socket, "updated")
        yield socket


def described_server(**environment):
    from support.server import serving

    command = [sys.executable, "-P", __file__]
    return serving(None, command=command, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}", **environment)


class DescribingEngine:
    """Its text is a chunk's priority and checksum. The prompt "hang" or "fail" does just that."""

    abilities = Abilities(4, languages=frozenset({"en", "fr"}), detection=True, keywords=True)
    alive = True

    def __init__(self):
        self.stats, self._lock = EngineStats(), threading.Lock()

    def _count(self, change):
        with self._lock:
            self.stats.running += change

    def submit(self, tasks, owner):
        futures = [Future() for _ in tasks]
        cancellation.watch(futures)
        for task, future in zip(tasks, futures, strict=True):
            self._count(1)
            future.add_done_callback(lambda _: self._count(-1))
            options = task.options
            text = f" priority {options.priority} sum {zlib.crc32(task.chunk.samples)}"
            with contextlib.suppress(InvalidStateError):
                if options.prompt == "fail":
                    future.set_exception(ZeroDivisionError())
                elif options.prompt != "hang":
                    time.sleep(0.01)
                    future.set_result(Decoding((Passage(text, (1,)),), True, language="en"))
        return futures


def read_options(parameters):
    return SpeechOptions(
        language=parameters.text("language", None, 40),
        prompt=parameters.text("prompt", "", 100),
        retries=False,
    )


class Handler:
    read_options = staticmethod(read_options)

    def __init__(self):
        self.pipeline = SpeechPipeline(DescribingEngine(), AudioLimits())

    def __call__(self, data):
        return {}


if __name__ == "__main__":
    from shared.logs import configure_logging
    from shared.serving import live_connection
    from shared.serving.app import serve
    from shared.serving.settings import ServerSettings

    if "UNPACED" in os.environ:  # so that an hour of audio takes a minute
        live_connection._HOST_SHARE = 10
    configure_logging()
    serve(Handler(), "described", ServerSettings.from_env(), "127.0.0.1", int(os.environ["PORT"]))
