"""The ONNX Runtime back end: find a graph that matches the weights, or make one."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from loguru import logger

from advert_classifier.checkpoint import GRAPH_FOLDER, ClassifierCheckpoint
from advert_classifier.export import GRAPH_FILE, export, exported_graph, fingerprint
from advert_classifier.plan import padding_groups
from advert_classifier.tokens import Tokens, padded
from advert_classifier.torch_models import in_float32, load_torch
from advert_classifier.weights import is_bert_family
from shared.errors import StartupError
from shared.runtime.device import Runtime

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_CPU_TOLERANCE = 1e-3
_CUDA_TOLERANCE = 2e-2  # its products round to TF32
_REQUIREMENTS = {"12": "requirements.txt", "13": "requirements-cuda13.txt"}  # by CUDA's version


def cuda_advice(built_for: str | None, present: str | None) -> str:
    """ONNX Runtime uses torch's CUDA libraries, so their major versions have to agree."""
    built, needed = ((version or "").partition(".")[0] for version in (built_for, present))
    if built == needed or needed not in _REQUIREMENTS:
        return ""
    build = f"is for CUDA {built}" if built else "has no CUDA"
    return f". This build {build}, and torch has {needed}: pip install -r {_REQUIREMENTS[needed]}"


class GraphModel:
    def __init__(self, file: Path, checkpoint: ClassifierCheckpoint, runtime: Runtime) -> None:
        import onnxruntime  # after torch, whose CUDA libraries it then finds

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = runtime.threads
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # shapes change with every batch
        options.add_session_config_entry("session.force_spinning_stop", "1")
        offered = runtime.on_gpu and _CUDA in onnxruntime.get_available_providers()
        cuda = [(_CUDA, {"device_id": runtime.device.index})] if offered else []
        self._session = onnxruntime.InferenceSession(str(file), options, [*cuda, _CPU])
        self._session.disable_fallback()  # or one failed batch would move it to the CPU for good
        # A provider that is offered can still fail to load, with nothing but a warning.
        self.on_gpu = _CUDA in self._session.get_providers()
        if runtime.on_gpu and not self.on_gpu:
            advice = cuda_advice(getattr(onnxruntime, "cuda_version", ""), torch.version.cuda)
            logger.warning(
                "ONNX Runtime's CUDA provider did not load, so its graph is on the CPU{}", advice
            )
        self.file = file
        self._pad_id = checkpoint.pad_id
        self._padding = checkpoint.padding_allowed(self.on_gpu)
        self._types = {
            given.name: np.int32 if "int32" in given.type else np.int64
            for given in self._session.get_inputs()
        }
        self._output = self._session.get_outputs()[0].name

    def __call__(self, batch: Sequence[Tokens]) -> np.ndarray:
        logits = []
        for group in padding_groups(batch, self._padding):
            inputs = padded(group, self._pad_id)
            feed = {name: inputs[name].astype(kind) for name, kind in self._types.items()}
            logits += self._session.run([self._output], feed)
        return np.concatenate(logits, dtype=np.float32)


def _cache_folder() -> Path:
    if chosen := os.environ.get("GRAPH_CACHE"):
        Path(chosen).mkdir(parents=True, exist_ok=True)
        return Path(chosen)
    # The repo may be read-only, and the container's user may have no home.
    folder = Path(tempfile.gettempdir()) / f"classifier-graphs-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user: set GRAPH_CACHE")
    return folder


def _candidates(checkpoint: ClassifierCheckpoint) -> Iterator[tuple[Path, Callable[[], Path]]]:
    """Places to look, best first, each with a function that gives its graph or raises."""
    can_export = not checkpoint.is_graph_only and is_bert_family(checkpoint.config)
    digest = fingerprint(checkpoint) if can_export else ""
    staged = checkpoint.folder / GRAPH_FOLDER
    if can_export and (staged / GRAPH_FILE).exists():
        yield staged, functools.partial(exported_graph, staged, digest)
    for file in checkpoint.optimum_graphs:
        yield file, file.absolute
    if can_export:
        cached = _cache_folder() / digest
        if (cached / GRAPH_FILE).exists():
            yield cached, functools.partial(exported_graph, cached, digest)
        yield cached, functools.partial(export, checkpoint, cached, digest)


def probe_logits(checkpoint: ClassifierCheckpoint, runtime: Runtime) -> np.ndarray | None:
    """What the weights make of the probes in float32, if there are weights."""
    if checkpoint.is_graph_only:
        return None
    exact = replace(in_float32(runtime), device=torch.device("cpu"))
    return load_torch(checkpoint, exact)(checkpoint.probes())


def check_graph(
    model: GraphModel, checkpoint: ClassifierCheckpoint, expected: np.ndarray | None
) -> None:
    logits = model(checkpoint.probes())
    if logits.shape[1:] != (len(checkpoint.labels),):
        raise ValueError(f"it does not give config.json's {len(checkpoint.labels)} labels")
    tolerance = _CUDA_TOLERANCE if model.on_gpu else _CPU_TOLERANCE
    if expected is not None and not np.allclose(logits, expected, tolerance, tolerance):
        raise ValueError("it disagrees with the weights on the probe sentences")


def load_graph(checkpoint: ClassifierCheckpoint, runtime: Runtime) -> GraphModel:
    try:
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise StartupError(f"onnxruntime cannot be imported: {error}") from error
    expected = probe_logits(checkpoint, runtime)
    reason = f"there is no model.onnx, and this {checkpoint.config.model_type} needs Optimum's"
    for place, find in _candidates(checkpoint):
        try:
            model = GraphModel(find(), checkpoint, runtime)
            check_graph(model, checkpoint, expected)
        except Exception as error:
            reason = f"{place}: {error}"
            logger.warning("Not using the graph at {}", reason)
        else:
            return model
    raise StartupError(reason)
