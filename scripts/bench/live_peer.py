"""A loop that gives each live turn to faster-whisper."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from bench.speech_contenders import faster_whisper


def turn_loop(weights: str, workers: int) -> Callable[[Any], Any]:
    """From turns, each a file of samples and the second at which it ends, to texts and their times.

    It pays for no socket, voice detection, partial text or retry.
    """
    transcribe = faster_whisper(
        weights, workers=workers, language="en", beam_size=1, temperature=0, without_timestamps=True
    )
    pool = ThreadPoolExecutor(workers)

    def run(turns: list[tuple[str, float]]) -> list[tuple[str, float]]:
        audio, futures = {file: np.load(file) for file, _ in turns}, {}
        start = time.perf_counter()

        def timed(file: str) -> tuple[str, float]:
            return transcribe(audio[file])["text"], time.perf_counter() - start

        for file, ready in sorted(turns, key=lambda turn: turn[1]):
            time.sleep(max(0.0, start + ready - time.perf_counter()))
            futures[file] = pool.submit(timed, file)
        return [futures[file].result() for file, _ in turns]

    return run
