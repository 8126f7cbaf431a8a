"""Load an encoder and its search, and run batches of chunks on them."""

import functools
from collections.abc import Generator, Hashable, Sequence
from pathlib import Path

import numpy as np

from shared.audio import SAMPLE_RATE
from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.tensors import Tensors
from shared.kernels.cuda_graph import GraphMemory, Graphs
from shared.models.frames import FrameEncoder
from shared.models.parakeet.encoder import ParakeetEncoder
from shared.models.wav2vec2 import Wav2Vec2Encoder
from shared.runtime.device import Runtime
from shared.runtime.thread import Job
from shared.runtime.work import Work, run_to_end
from shared.speech.engine import Decode, Decoding, Passage
from shared.speech.frames.ctc import CtcSearch
from shared.speech.frames.keywords import KeywordBias
from shared.speech.frames.search import Emission, Search
from shared.speech.frames.transducer import TransducerSearch
from shared.speech.frames.vocabulary import Vocabulary
from shared.speech.respelling import respell
from shared.stats import report_overflow

LONGEST_SECONDS = 30

_GPU_BATCH, _GPU_BATCH_SECONDS = 64, 960
_CPU_BATCH_SECONDS = 40  # more would hold up other requests, and gain nothing
_FEWEST_SAMPLES = 800


class FrameModel:
    def __init__(self, folder: Path, runtime: Runtime) -> None:
        self._folder, self._config = folder, ConfigFile(folder)
        self.kind = self._config.text("model_type")
        self.vocabulary = Vocabulary(folder, self.kind)
        self.runtime = runtime
        self.encoder, self.search = self._load()

    def _load(self) -> tuple[FrameEncoder, Search]:
        folder, config, runtime = self._folder, self._config, self.runtime
        tensors = Tensors.open(folder)
        if self.kind == "wav2vec2":
            blank = config.size("pad_token_id", 0, least=0)
            return Wav2Vec2Encoder(folder, tensors, runtime), CtcSearch(blank)
        tensors = tensors.renamed(lambda name: None if name.endswith("_tracked") else name)
        graphs = Graphs(GraphMemory(runtime)) if runtime.host_bound else None
        search: Search
        if self.kind == "parakeet_ctc":
            (weight, bias), blank = tensors.biased("ctc_head"), config.size("pad_token_id", least=0)
            head, search = (weight.flatten(1), bias), CtcSearch(blank)
        else:
            head = tensors.biased("encoder_projector")
            search = TransducerSearch(tensors, config, runtime, graphs)
        most_samples = LONGEST_SECONDS * SAMPLE_RATE
        encoder = ParakeetEncoder(folder, tensors, head, runtime, graphs, most_samples)
        tensors.refuse_leftovers()
        return encoder, search

    def batch_key(self, task: Decode) -> Hashable:
        """A GPU pads a batch to its longest chunk, so lengths within a doubling go together."""
        size = int(task.chunk.seconds / 4).bit_length() if self.runtime.host_bound else 0
        return task.options.keywords, size

    def batch_share(self, task: Decode) -> float:
        if self.runtime.host_bound:
            return max(1 / _GPU_BATCH, task.chunk.seconds / _GPU_BATCH_SECONDS)
        return task.chunk.seconds / _CPU_BATCH_SECONDS

    def run(self, jobs: Sequence[Job[Decode, Decoding]]) -> Generator[None, None, None]:
        work = self._decode(jobs)
        if self.runtime.host_bound:  # another batch's graphs would overwrite this one's frames
            run_to_end(work)
        yield from (None for _ in work)

    def _decode(self, jobs: Sequence[Job[Decode, Decoding]]) -> Work[None]:
        clips = (job.item.chunk.samples for job in jobs)
        frames = yield from self.encoder(
            [np.pad(clip, (0, max(0, _FEWEST_SAMPLES - len(clip)))) for clip in clips]
        )
        if (wider := self.runtime.wider) and not frames.rows.isfinite().all():
            report_overflow(wider.precision)
            del self.encoder, self.search
            self.runtime = wider
            self.encoder, self.search = self._load()
            return (yield from self._decode(jobs))
        searches = [(yield from self.search(frames))]
        if keywords := jobs[0].item.options.keywords:
            bias = KeywordBias(keywords, self.vocabulary.pieces)
            searches.append((yield from self.search(frames, bias)))
        seconds = self.encoder.samples_a_frame / SAMPLE_RATE
        for job, *found in zip(jobs, *searches, strict=True):
            job.finish_later(functools.partial(self._decoding, job.item, found, seconds))

    def _decoding(
        self, task: Decode, found: list[list[Emission]], frame_seconds: float
    ) -> Decoding:
        """A greedy search cannot go back, so of a biased one only whole keywords are kept."""
        plain, *biased = (
            Decoding((Passage("", tokens, scores=scores),), True)
            for tokens, scores in (self.vocabulary.scored(one, frame_seconds) for one in found)
        )
        return respell(plain, biased[0], task.options.keywords) if biased else plain
