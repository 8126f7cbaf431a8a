"""Factories for the speakers benchmark. Audio comes as a NumPy file, so nobody pays to decode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bench.harness import CACHE, THREADS, load_handler

Diarize = Callable[[Any], list[tuple[float, float, str]]]

# What sherpa-onnx reads from its own export of the segmentation model, and the Hub's file lacks.
_SEGMENTATION_METADATA = {
    "num_speakers": "3",
    "powerset_max_classes": "2",
    "num_classes": "7",
    "sample_rate": "16000",
    "window_size": "160000",
    "receptive_field_size": "991",
    "receptive_field_shift": "270",
}


def ours() -> Diarize:
    """Takes a list of files, which it hears as one recording."""
    from shared.audio.inputs import AudioLimits
    from shared.logs import configure_logging
    from shared.speakers.diarizer import Diarizer
    from shared.speakers.options import SpeakerOptions

    configure_logging()
    start = Diarizer().prepare(SpeakerOptions(), AudioLimits())

    def diarize(files: list[str]) -> list[tuple[float, float, str]]:
        diarization = start()
        for file in files:
            diarization.hear(np.load(file))
        return [(turn.start, turn.end, turn.speaker) for turn in diarization.turns()]

    return diarize


def sherpa_onnx(segmentation: str, embedding: str, threshold: float, **windows: float) -> Diarize:
    import onnx
    import sherpa_onnx as sherpa

    model, described = onnx.load(segmentation, "protobuf"), CACHE / "segmentation.onnx"
    onnx.helper.set_model_props(model, _SEGMENTATION_METADATA)
    onnx.save(model, described)
    pyannote = sherpa.OfflineSpeakerSegmentationPyannoteModelConfig(str(described), **windows)
    diarizer = sherpa.OfflineSpeakerDiarization(
        sherpa.OfflineSpeakerDiarizationConfig(
            sherpa.OfflineSpeakerSegmentationModelConfig(pyannote, num_threads=THREADS),
            sherpa.SpeakerEmbeddingExtractorConfig(embedding, num_threads=THREADS),
            sherpa.FastClusteringConfig(threshold=threshold),
        )
    )

    def diarize(files: list[str]) -> list[tuple[float, float, str]]:
        result = diarizer.process(np.concatenate([np.load(file) for file in files]))
        return [(one.start, one.end, str(one.speaker)) for one in result.sort_by_start_time()]

    return diarize


def error_rates() -> Callable[[Any], list[float]]:
    """From each file's true and found turns to the error rate, with overlap scored and skipped."""
    from pyannote.core import Annotation, Segment, Timeline
    from pyannote.metrics.diarization import DiarizationErrorRate

    def annotation(turns: list[Any]) -> Any:
        return Annotation.from_records(
            (Segment(start, end), track, name) for track, (start, end, name) in enumerate(turns)
        )

    def rate(files: list[Any], skip_overlap: bool) -> float:
        metric = DiarizationErrorRate(collar=0.5, skip_overlap=skip_overlap)
        for truth, found, seconds in files:
            metric(annotation(truth), annotation(found), uem=Timeline([Segment(0, seconds)]))
        return float(100 * abs(metric))

    return lambda files: [rate(files, False), rate(files, True)]


def transcriber(weights: str) -> Callable[[Any], Any]:
    """From a file and parameters to whisper_vllm's reply."""
    handler = load_handler("whisper_vllm", weights)

    def transcribe(task: dict[str, Any]) -> Any:
        with open(task["file"], "rb") as file:
            return handler({"inputs": file.read(), "parameters": task["parameters"]})

    return transcribe
