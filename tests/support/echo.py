"""`python echo.py`: the server, around a handler whose speed and reply the request controls."""

import os
import sys
import time
from concurrent.futures import Future

from shared.completion import Completion, Piece
from shared.logs import configure_logging
from shared.serving.app import serve
from shared.serving.settings import ServerSettings


def hold_gil(cpu_seconds):
    """As one long call into C does."""
    interval, end = sys.getswitchinterval(), time.thread_time() + cpu_seconds
    sys.setswitchinterval(1000)
    while time.thread_time() < end:
        pass
    sys.setswitchinterval(interval)


class Handler:
    alive = True

    def __call__(self, data):
        self.alive = data["inputs"] != "die"
        time.sleep(data.get("seconds", 0))
        if "hold_gil" in data:
            hold_gil(data["hold_gil"])
        inputs = data["inputs"] * data.get("repeats", 1)
        return {"inputs": inputs, **data["parameters"]} if inputs else 1 / 0

    def complete(self, prompts, parameters):
        def start(emit):
            for count in range(parameters["repeats"]):
                emit(Piece(0, 0, prompts[0], None, count))
            return [Future()]  # which never ends

        return Completion([1], 1, start)


if __name__ == "__main__":
    configure_logging()
    port, weights = int(os.environ["PORT"]), os.environ.get("WEIGHTS")
    serve(Handler(), "echo", ServerSettings.from_env(), "127.0.0.1", port, weights=weights)
