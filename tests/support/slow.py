"""The real server around a model that is slow, and that then fails or hangs if its prompt says so.

Its replies may be silent for `SILENCE` seconds, and each piece of work takes `WORK` seconds.
"""

import contextlib
import os
import sys
import threading
import time
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace

from shared import cancellation
from shared.audio.inputs import AudioLimits
from shared.completion import Completion, Piece
from shared.options import Parameters
from shared.speech.engine import Abilities, Decoding, Passage, SpeechOptions
from shared.speech.formats import read_format, render
from shared.speech.pipeline import SpeechPipeline
from support.handlers import ROOT

SILENCE, WORK = 0.1, 1.25
SAID = "Slow and steady."


def slow_server(**environment):
    from support.server import serving

    command = [sys.executable, "-P", __file__]
    return serving(None, command=command, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}", **environment)


def _later(prompt, result):
    future = Future()
    cancellation.watch([future])

    def finish():
        with contextlib.suppress(InvalidStateError):
            if prompt == "fail":
                future.set_exception(ZeroDivisionError())
            else:
                future.set_result(result())

    if prompt != "hang":
        threading.Timer(0 if prompt == "hurry" else WORK, finish).start()
    return future


class _Engine:
    abilities, alive = Abilities(1, segment_times=True), True

    def submit(self, tasks, owner):
        (task,) = tasks
        decoding = Decoding((Passage(f" {SAID}", (1,), -0.1, 0.0, task.chunk.seconds),), True)
        return [_later(task.options.prompt, lambda: decoding)]


class _Pipeline(SpeechPipeline):
    def start(self, inputs, options):
        time.sleep(3 * SILENCE * (options.prompt == "ponder"))
        return super().start(inputs, options)


class Handler:
    pipeline, chat_defaults = _Pipeline(_Engine(), AudioLimits()), {}

    def read_options(self, parameters):
        return SpeechOptions(prompt=parameters.text("prompt", "", 100), retries=False)

    def read_parameters(self, parameters):
        return read_format(parameters, self.read_options(parameters), _Engine.abilities)

    def __call__(self, data):
        if data["inputs"] == "a string":
            return _later("", lambda: SAID).result()
        if data["inputs"] == "lazily":
            return _slow_items()
        format, options = self.read_parameters(Parameters(data))
        (transcript,) = self.pipeline.start(data["inputs"], options).result()
        return render(transcript, format, options)

    def complete(self, prompts, parameters):
        last = Piece(0, 0, SAID, "length", 1)
        return Completion([1], 1, lambda emit: [_later(prompts[0], lambda: emit(last))])

    def chat(self, messages, parameters):
        return self.complete([messages[0]["content"]], parameters)


def _slow_items():
    """Each of its strings is longer than a chunk of the reply."""
    for _ in range(3):
        yield "x" * 1_500_000
        time.sleep(WORK / 2)


if __name__ == "__main__":
    from shared.logs import configure_logging
    from shared.serving.app import serve
    from shared.serving.settings import ServerSettings

    configure_logging()
    settings = replace(ServerSettings.from_env(), keepalive_seconds=SILENCE)
    serve(Handler(), "slow", settings, "127.0.0.1", int(os.environ["PORT"]))
