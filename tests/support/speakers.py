"""Conversations of real clips, and an embedding model that needs no download.

Each speaker's clips carry a faint steady tone of their own, which the stand-in listens for. The
segmentation model, the filter banks and the clustering are real. With SPEAKER_MODEL set, the same
tests run on that model, which tells the voices themselves apart.
"""

import base64
import os

import numpy as np
import onnx
import soxr
from onnx.numpy_helper import from_array

from support import host
from support.audio import RATE, samples, wav

# Each is a tone in hertz, and a speed: slowed down, the English speaker sounds like a man.
_SPEAKERS = {"ann": (5200, 1), "bob": (6100, 0.8), "eve": (7200, 1)}
_PAUSE_SECONDS = 0.5
_DIARIZE = """
import sys, numpy
from shared.audio.inputs import AudioLimits
from shared.speakers.diarizer import Diarizer
from shared.speakers.options import SpeakerOptions
diarization = Diarizer().prepare(SpeakerOptions(), AudioLimits())()
diarization.hear(numpy.load(sys.argv[1]))
print(*(turn.speaker for turn in diarization.turns()))
"""
_STEADY_BANDS = """
<ir_version: 8, opset_import: ["": 13]>
steady_bands (float[N, T, 80] x) => (float[N, 80] embedding) {
    later = Slice(x, one, end, one)
    earlier = Slice(x, zero, last, one)
    change = Sub(later, earlier)
    size = Abs(change)
    small = Less(size, tolerance)
    steady = Cast<to = 1>(small)
    share = ReduceMean<axes = [1], keepdims = 0>(steady)
    excess = Sub(share, usual)
    embedding = Max(excess, floor)
}
"""

DIALOGUE = (
    ("ann", "en-conf-onlyperson"),
    ("bob", "en-agent-pass"),
    ("ann", "en-conf-leaderhasleft"),
    ("bob", "en-all-circuits-busy-now"),
)


def write_stand_in(file, **metadata):
    """A model that gives, for each mel band, how often it does not change between frames."""
    model = onnx.parser.parse_model(_STEADY_BANDS)
    indices = {"zero": 0, "one": 1, "last": -1, "end": 10**6}
    levels = {"tolerance": 0.15, "usual": 0.4, "floor": 0.01}
    for values, kind in ((indices, np.int64), (levels, np.float32)):
        model.graph.initializer.extend(from_array(kind([v]), name) for name, v in values.items())
    onnx.helper.set_model_props(model, metadata)
    file.write_bytes(model.SerializeToString())
    return file


def embedding_model(folder):
    return os.environ.get("SPEAKER_MODEL") or str(write_stand_in(folder / "stand-in.onnx"))


def say(speaker, clip):
    hertz, speed = _SPEAKERS[speaker]
    voice = soxr.resample(samples(clip), RATE * speed, RATE)
    bands = np.fft.rfft(voice)
    bands[np.abs(np.fft.rfftfreq(len(voice), 1 / RATE) - hertz) < 300] = 0  # room for the tone
    tone = 0.003 * np.sin(2 * np.pi * hertz * np.arange(len(voice)) / RATE)
    return (np.fft.irfft(bands, len(voice)) + tone).astype(np.float32)


def conversation(lines=DIALOGUE):
    """The samples, and each line's span in seconds."""
    parts = [np.pad(say(*line), (0, round(_PAUSE_SECONDS * RATE))) for line in lines]
    ends = np.cumsum([0, *map(len, parts)]) / RATE
    audio = np.concatenate(parts)
    audio += np.random.default_rng(0).normal(0, 1e-4, len(audio)).astype(np.float32)
    return audio, list(zip(ends[:-1], ends[1:] - _PAUSE_SECONDS, strict=True))


def data_url(audio):
    return "data:audio/wav;base64," + base64.b64encode(wav(audio)).decode()


def reference(speaker, clip):
    return data_url(conversation([(speaker, clip)])[0])


def assert_diarizes_offline(repo, python):
    """With the models that a staged repo has, and no others."""
    np.save(repo.parent / "talk.npy", conversation()[0])
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(repo.parent / "empty"), "THREADS": "1"}
    done = host.run(python, "-c", _DIARIZE, "../talk.npy", cwd=repo, SPEAKER_MODEL="", **offline)
    assert done.stdout.split() == list("ABAB")
