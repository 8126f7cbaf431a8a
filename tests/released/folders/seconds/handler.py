"""A SpeechEngine that says how long each chunk is."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path.insert(0, _HERE)

from shared.audio.inputs import AudioLimits
from shared.options import Parameters
from shared.runtime.worker import Worker
from shared.speech.engine import Abilities, Decoding, Passage, SpeechOptions
from shared.speech.pipeline import SpeechPipeline


class Seconds:
    def batch_key(self, task):
        return None

    def batch_share(self, task):
        return 0.25

    def run(self, jobs):
        for job in jobs:
            job.finish(Decoding((Passage(f" {job.item.chunk.seconds:.0f} seconds", (1,)),), True))
        yield


class Engine:
    abilities = Abilities(4)

    def __init__(self):
        self.worker = Worker(Seconds)

    @property
    def alive(self):
        return self.worker.alive

    def submit(self, tasks, owner):
        assert tasks
        return self.worker.submit(tasks, owner)


class EndpointHandler:
    def __init__(self, path=""):
        self.pipeline = SpeechPipeline(Engine(), AudioLimits.from_env())

    def read_options(self, parameters):
        return SpeechOptions(retries=parameters.flag("retries", False))

    def __call__(self, data):
        options = self.read_options(Parameters(data))
        return {"text": self.pipeline.start(data.get("inputs"), options).result()[0].text}


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__)
