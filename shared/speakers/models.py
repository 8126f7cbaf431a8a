"""The segmentation model and the embedding model, on ONNX Runtime."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import kaldi_native_fbank
import numpy as np
import onnxruntime
from loguru import logger

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.settings import Settings
from shared.speakers.activity import TRACKS, WINDOW, WINDOW_FRAMES
from shared.speakers.sources import EMBEDDING, SEGMENTATION, SpeakerModelError, SpeakerModelSource

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# The local speakers that each of the segmentation model's classes stands for.
_POWERSET = np.array(
    [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], np.float32
)
_MEL_BINS = 80
# The embedding model takes no mask, so a batch holds clips of one length. Each clip is cut or
# repeated to a multiple of this many frames, which also keeps the shapes on a GPU few.
_LENGTH_STEP = 20
# On a CPU, larger batches fall out of the cache.
_BATCH_FRAMES, _BATCH_WINDOWS = {_CPU: 1600, _CUDA: 20_000}, {_CPU: 2, _CUDA: 32}
_MOST_WORKERS = 8
# In ONNX's protobuf: an AveragePool's count_include_pad of 1, its kernel_shape, and pads of 0.
_UNPADDED_POOL = re.compile(
    rb"(\x11count_include_pad\x18)\x01(?=.{7}kernel_shape.{,24}?\x04pads(?:\x40\x00)+\xa0)",
    re.DOTALL,
)


def repaired(model: Path) -> Path | bytes:
    """Before 1.29, ONNX Runtime divides a pool's last, shorter window by the full length.

    That silently moves CAM++'s embeddings, to a cosine of 0.85 with the right ones. Builds for
    CUDA 12 are that old. A pool with no padding is the same without the flag, which avoids it.
    """
    content, count = _UNPADDED_POOL.subn(b"\\g<1>\x00", model.read_bytes())
    return content if count else model


def providers(device: str) -> list[Any]:
    kind, _, index = device.partition(":")
    if kind == "cpu" or _CUDA not in onnxruntime.get_available_providers():
        return [_CPU]
    # The default search times every convolution again for each new shape. The arena is kept
    # small because the speech model has most of the GPU's memory.
    cuda = {
        "device_id": int(index or 0),
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
    }
    return [(_CUDA, cuda), _CPU]


class _Session:
    """Its layers are too small to share among threads, so each worker runs a batch of its own."""

    def __init__(
        self, source: SpeakerModelSource, device: str, workers: ThreadPoolExecutor
    ) -> None:
        self._workers = workers
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # it would keep a plan for each shape
        model = repaired(source.locate())
        self._session = onnxruntime.InferenceSession(model, options, providers(device))
        self.provider: str = self._session.get_providers()[0]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self._input = self._session.get_inputs()[0].name

    def run(self, batch: np.ndarray) -> np.ndarray:
        return self._session.run(None, {self._input: batch})[0]

    def submit(self, batch: np.ndarray) -> Future[np.ndarray]:
        return self._workers.submit(self.run, batch)


def _full_scale(samples: Samples) -> Samples:
    """Both models ignore gain, except that very quiet audio sinks below their epsilons."""
    return samples / max(float(np.abs(samples).max(initial=0)), 1e-4)


class Segmenter:
    """pyannote's segmentation 3.0, or a fine-tune of it."""

    def __init__(self, device: str, workers: ThreadPoolExecutor) -> None:
        self._model = _Session(SEGMENTATION, device, workers)
        shape = self._model.run(np.zeros((1, 1, WINDOW), np.float32)).shape[1:]
        if shape != (WINDOW_FRAMES, len(_POWERSET)):
            raise ValueError(f"its output for 10 s has the shape {list(shape)}")

    def __call__(self, windows: Sequence[Samples]) -> np.ndarray:
        """[windows, frames, local speakers]: the probability that each is speaking."""
        activity = np.zeros((len(windows), WINDOW_FRAMES, TRACKS), np.float32)
        if audible := [number for number, window in enumerate(windows) if window.any()]:
            scaled = np.stack([_full_scale(windows[number]) for number in audible])[:, None]
            size = _BATCH_WINDOWS[self._model.provider]
            runs = [
                self._model.submit(scaled[at : at + size]) for at in range(0, len(scaled), size)
            ]
            activity[audible] = np.exp(np.concatenate([run.result() for run in runs])) @ _POWERSET
        return activity


class Embedder:
    """A model from Kaldi filter banks [N, T, 80] to voices, as 3D-Speaker and WeSpeaker export."""

    def __init__(self, device: str, workers: ThreadPoolExecutor) -> None:
        self._model = _Session(EMBEDDING, device, workers)
        self.provider = self._model.provider
        metadata = self._model.metadata
        if int(metadata.get("sample_rate", SAMPLE_RATE)) != SAMPLE_RATE:
            raise ValueError(f"it needs audio at {metadata['sample_rate']} Hz")
        if metadata.get("feature_normalize_type", "") not in ("", "global-mean"):
            raise ValueError(f"it needs {metadata['feature_normalize_type']} normalisation")
        self._scale = 32768 if metadata.get("normalize_samples") == "0" else 1
        self._fbank = kaldi_native_fbank.FbankOptions()
        self._fbank.frame_opts.dither = 0
        self._fbank.frame_opts.snip_edges = False
        self._fbank.mel_opts.num_bins = _MEL_BINS
        _, self.width = self._model.run(np.zeros((2, _LENGTH_STEP, _MEL_BINS), np.float32)).shape

    def features(self, clip: Samples) -> np.ndarray:
        """The mean is always subtracted: WeSpeaker's models need it, though their files omit it."""
        fbank = kaldi_native_fbank.OnlineFbank(self._fbank)
        fbank.accept_waveform(SAMPLE_RATE, (_full_scale(clip) * self._scale).tolist())
        fbank.input_finished()
        frames = np.stack([fbank.get_frame(number) for number in range(fbank.num_frames_ready)])
        length = max(1, round(len(frames) / _LENGTH_STEP)) * _LENGTH_STEP
        return np.resize(frames - frames.mean(0), (length, _MEL_BINS))

    def queue(self) -> "EmbeddingQueue":
        return EmbeddingQueue(self)

    def submit(self, features: Sequence[np.ndarray]) -> Future[np.ndarray]:
        """The clips must be equally long."""
        return self._model.submit(np.stack(features))


class EmbeddingQueue:
    """One recording's clips. Each waits until there is a whole batch of its length."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._count = 0
        self._waiting: dict[int, dict[int, np.ndarray]] = defaultdict(dict)  # by length and row
        self._submitted: list[tuple[list[int], Future[np.ndarray]]] = []

    def add(self, clip: Samples) -> None:
        if len(clip):
            features = self._embedder.features(clip)
            batch = self._waiting[len(features)]
            batch[self._count] = features
            if len(batch) * len(features) >= _BATCH_FRAMES[self._embedder.provider]:
                self._submit(len(features))
        self._count += 1

    def finish(self) -> np.ndarray:
        """A unit vector for each clip, or zeros for an empty one."""
        for length in sorted(self._waiting, reverse=True):
            self._submit(length)
        embeddings = np.zeros((self._count, self._embedder.width), np.float32)
        for rows, run in self._submitted:
            embeddings[rows] = np.nan_to_num(run.result(), posinf=0, neginf=0)
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True).clip(1e-9)

    def _submit(self, length: int) -> None:
        batch = self._waiting.pop(length)
        self._submitted.append((list(batch), self._embedder.submit(list(batch.values()))))


@contextlib.contextmanager
def _loading(source: SpeakerModelSource, kind: str) -> Iterator[None]:
    try:
        yield
    except SpeakerModelError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        problem = f"{source.chosen or source.default} does not run as {kind}: {error}"
        problem = " ".join(problem.split()).rstrip(".")
        raise SpeakerModelError(source.setting, problem) from error


class SpeakerModels:
    def __init__(self, settings: Settings, threads: int) -> None:
        on_cpu = providers(settings.device) == [_CPU]
        workers = ThreadPoolExecutor(min(threads, _MOST_WORKERS) if on_cpu else 1, "speaker-models")
        with _loading(SEGMENTATION, "a segmentation model"):
            self.segment = Segmenter(settings.device, workers)
        with _loading(EMBEDDING, "a speaker embedding model"):
            self.embed = Embedder(settings.device, workers)
        logger.info("Loaded the speaker models on {}", self.embed.provider)
