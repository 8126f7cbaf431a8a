"""An endpoint has one `Diarizer`, which starts a `Diarization` for each recording.

The models, SciPy and the filter banks are loaded by the first request that asks for speakers.
"""

import functools
import importlib.util
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from shared import cancellation
from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.audio.inputs import AudioLimits, read_audio
from shared.errors import RequestError, TooLargeError
from shared.settings import Settings
from shared.speakers.activity import Stitcher
from shared.speakers.options import REFERENCES, SpeakerOptions
from shared.speakers.subsegments import Subsegment, find_subsegments
from shared.speakers.turns import Turn
from shared.speakers.voices import Voices

if TYPE_CHECKING:
    from shared.speakers.models import SpeakerModels

_BATCH_SAMPLES = 40 * SAMPLE_RATE
_LONGEST_REFERENCE, _SHORTEST_REFERENCE = 120, 0.5  # seconds of audio, and of speech


class Diarization:
    """One recording's speakers. Call `hear` with all of its samples in order, and then `turns`."""

    def __init__(
        self,
        models: "SpeakerModels",
        pool: ThreadPoolExecutor,
        options: SpeakerOptions,
        known: Mapping[str, Voices],
    ) -> None:
        self._models, self._pool, self._options, self._known = models, pool, options, known
        self._stitcher = Stitcher(models.segment)
        self._waiting = np.zeros(0, np.float32)
        self._running: Future[None] | None = None
        self._queue = models.embed.queue()
        self._subsegments: list[Subsegment] = []
        self._closed = False

    def hear(self, samples: Samples) -> None:
        """Waits when it is a whole batch ahead of the models, which bounds the memory."""
        self._waiting = np.concatenate([self._waiting, samples])
        while len(self._waiting) >= _BATCH_SAMPLES:
            batch, self._waiting = np.split(self._waiting, [_BATCH_SAMPLES])
            self._submit(batch, last=False)

    def turns(self) -> list[Turn]:
        """Finish listening. Call this or `main_voice`, once."""
        from shared.speakers.naming import name_turns

        subsegments, voices, labels = self._finish(self._options)
        return name_turns(subsegments, voices, labels, self._known) if subsegments else []

    def main_voice(self) -> Voices | None:
        """The voice that speaks most, since a sample may hold a word from someone else."""
        subsegments, voices, labels = self._finish(SpeakerOptions())
        if not subsegments:
            return None
        speakers = voices.grouped(labels)
        return speakers[np.argsort(speakers.seconds)[-1:]]

    def close(self) -> None:
        """Drop the work. Any thread may call this."""
        self._closed = True

    def _finish(self, options: SpeakerOptions) -> tuple[list[Subsegment], Voices, np.ndarray]:
        from shared.speakers.clustering import cluster

        self._submit(self._waiting, last=True)
        self._wait()
        self._waiting = np.zeros(0, np.float32)  # a request may hold thousands of finished clips
        embeddings = self._queue.finish()
        labels = cluster(self._subsegments, embeddings, options.min_speakers, options.max_speakers)
        seconds = np.array([subsegment.clean_seconds for subsegment in self._subsegments])
        return self._subsegments, Voices.of(embeddings, seconds), labels

    def _wait(self) -> None:
        if self._running:
            self._running.result()

    def _submit(self, samples: Samples, *, last: bool) -> None:
        # With one batch in the queue for each recording, requests take turns at the models.
        self._wait()
        cancellation.check()
        self._running = self._pool.submit(self._listen, samples, last)

    def _listen(self, samples: Samples, last: bool) -> None:
        if not self._closed:
            for subsegment, clip in find_subsegments(self._stitcher.push(samples, last=last)):
                self._subsegments.append(subsegment)
                self._queue.add(clip)


class Diarizer:
    def __init__(self) -> None:
        self._loading = threading.Lock()
        self._loaded: tuple[SpeakerModels, ThreadPoolExecutor] | None = None

    def prepare(self, options: SpeakerOptions, limits: AudioLimits) -> Callable[[], Diarization]:
        """Refuses at once a broken sample, or a model that cannot be had.

        Call the result for each of the request's recordings.
        """
        samples = [
            _decode_reference(name, reference, limits)
            for name, reference in zip(options.names, options.references, strict=True)
        ]
        start = functools.partial(Diarization, *self._load(), options)
        known: dict[str, Voices] = {}
        for name, sample in zip(options.names, samples, strict=True):
            listening = start({})
            listening.hear(sample)
            voice = listening.main_voice()
            if voice is None or voice.seconds.sum() < _SHORTEST_REFERENCE:
                raise _bad_reference(name, "It has too little speech. Send 2 to 10 seconds")
            known[name] = known[name] + voice if name in known else voice
        return functools.partial(start, known)

    def _load(self) -> tuple["SpeakerModels", ThreadPoolExecutor]:
        """A failure is not remembered, since the Hub may be back for the next request."""
        with self._loading:
            if self._loaded is None:
                if not all(map(importlib.util.find_spec, ("kaldi_native_fbank", "scipy"))):
                    message = "speakers needs kaldi-native-fbank and scipy in requirements.txt"
                    raise RequestError(message, parameter="speakers")
                from shared.speakers.models import SpeakerModels

                settings = Settings.from_env()
                models = SpeakerModels(settings, settings.cores)
                self._loaded = models, ThreadPoolExecutor(1, "speakers")
            return self._loaded


def _bad_reference(name: str, problem: str) -> RequestError:
    message = f"The sample of {name!r} in {REFERENCES} cannot be used: {problem}"
    return RequestError(message, parameter=REFERENCES)


def _decode_reference(name: str, reference: str, limits: AudioLimits) -> Samples:
    try:
        return read_audio(reference, replace(limits, seconds=_LONGEST_REFERENCE))[0].samples()
    except TooLargeError as error:
        limit = f"{_LONGEST_REFERENCE} seconds and {limits.file_megabytes} MB"
        raise _bad_reference(name, f"A sample may have at most {limit}") from error
    except RequestError as error:
        raise _bad_reference(name, str(error)) from error
