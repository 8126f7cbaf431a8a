"""Factories for the speech benchmarks. Each gives a function from a file's path to a reply."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.harness import THREADS, load_handler

Transcriber = Callable[[Any], dict[str, Any]]


def ours(folder: str, weights: str, parameters: dict[str, Any]) -> Transcriber:
    handler = load_handler(folder, weights)
    return lambda file: handler({"inputs": Path(file).read_bytes(), "parameters": parameters})


def faster_whisper(
    weights: str, batch_size: int = 0, workers: int = 1, **options: Any
) -> Transcriber:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(
        weights, "cpu", compute_type="int8", cpu_threads=THREADS // workers, num_workers=workers
    )
    if batch_size:
        model, options = BatchedInferencePipeline(model), options | {"batch_size": batch_size}

    def transcribe(file: str) -> dict[str, Any]:
        segments, _ = model.transcribe(file, **options)
        return {"text": "".join(segment.text for segment in segments)}

    return transcribe


def faster_whisper_verbose(weights: str) -> Transcriber:
    """Greedy, with its voice detector. It takes a file, a language and whether to time words."""
    from faster_whisper import WhisperModel

    model = WhisperModel(weights, "cpu", compute_type="int8", cpu_threads=THREADS)

    def transcribe(task: tuple[str, str, bool]) -> dict[str, Any]:
        file, language, timed = task
        options = {"beam_size": 1, "vad_filter": True, "word_timestamps": timed}
        segments = list(model.transcribe(file, language, **options)[0])
        words = [word for segment in segments for word in segment.words or ()]
        return {
            "text": "".join(segment.text for segment in segments),
            "segments": [{"start": one.start, "end": one.end} for one in segments],
            "words": [{"word": one.word, "start": one.start, "end": one.end} for one in words],
        }

    return transcribe


def faster_whisper_under_load(weights: str, workers: int, clients: int) -> Callable[[Any], Any]:
    """From a list of files to each one's reply and latency. It has no HTTP to pay for."""
    transcribe = faster_whisper(
        weights, workers=workers, language="en", beam_size=1, without_timestamps=True
    )
    pool = ThreadPoolExecutor(clients)

    def timed(file: str) -> tuple[Any, float]:
        start = time.perf_counter()
        return transcribe(file), time.perf_counter() - start

    return lambda files: list(pool.map(timed, files))


def original_french(weights: str) -> Transcriber:
    """transformers in float32, with the settings of the handler that whisper_fr replaces."""
    import torch
    from faster_whisper import decode_audio
    from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

    logging.set_verbosity_error()
    processor = WhisperProcessor.from_pretrained(weights)
    model = WhisperForConditionalGeneration.from_pretrained(weights, torch_dtype=torch.float32)
    model.generation_config.update(suppress_tokens=None, begin_suppress_tokens=None)

    def transcribe(file: str) -> dict[str, Any]:
        features = processor(decode_audio(file), sampling_rate=16_000, return_tensors="pt")
        tokens = model.generate(
            features.input_features,
            language="fr",
            task="transcribe",
            max_length=256,
            num_beams=6,
            repetition_penalty=1.1,
            no_repeat_ngram_size=3,
            early_stopping=True,
        )
        return {"text": processor.decode(tokens[0], skip_special_tokens=True)}

    return transcribe
