"""A BatchModel that gives each text's length, times a weight."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path.insert(0, _HERE)

from shared import values
from shared.checkpoint import Tensors, locate
from shared.logs import configure_logging
from shared.runtime.worker import Job, Worker, run_now


class Lengths:
    def __init__(self, path):
        self.scale = float(Tensors.open(locate(path)).take("scale", 1))
        assert run_now(self, ["a"]) == [self.scale]

    def batch_key(self, item):
        return None

    def batch_share(self, item):
        return 0.1

    def run(self, jobs: list[Job]):
        for job in jobs:
            job.finish(len(job.item) * self.scale)
            yield


class EndpointHandler:
    def __init__(self, path=""):
        configure_logging()
        self.worker = Worker(lambda: Lengths(path))

    @property
    def alive(self):
        return self.worker.alive

    def __call__(self, data):
        return {"score": self.worker.map([values.to_text("inputs", data.get("inputs"), 99)])[0]}


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__)
