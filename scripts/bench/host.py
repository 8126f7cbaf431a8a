"""The work around a model, which is what starves a GPU. Models that cost nothing lay it bare."""

import argparse
import statistics
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest import mock

from bench.harness import (
    CACHE,
    ROOT,
    Contender,
    alternate,
    load_handler,
    print_table,
    read_table,
    started,
)

_RUNS = 5
_MP3_SECONDS, _MP3_RATE = 13 * 60, 44_100
_SENTENCES = 38_000
_TOKENIZER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def our_audio() -> Callable[[str], float]:
    from shared.audio.inputs import AudioLimits
    from shared.speech.engine import Abilities, Decoding, SpeechOptions, Task
    from shared.speech.pipeline import SpeechPipeline

    class Instant:
        abilities, alive = Abilities(32, continuous=True), True

        def submit(self, tasks: Sequence[Task], owner: Hashable) -> list[Future[Any]]:
            futures: list[Future[Any]] = [Future() for _ in tasks]
            for future in futures:
                future.set_result(Decoding((), True))
            return futures

    pipeline, options = SpeechPipeline(Instant(), AudioLimits()), SpeechOptions(retries=False)
    return lambda file: pipeline.start(Path(file).read_bytes(), options).result()[0].seconds


def our_audio_by_thread(root: str) -> Callable[[str], tuple[float, float]]:
    """With that checkout's code. Gives the CPU's seconds: in all, and of the busiest thread."""
    sys.path.insert(0, root)
    transcribe, run, used = our_audio(), threading.Thread.run, []

    def counted(thread: threading.Thread) -> None:
        run(thread)
        used.append(time.thread_time())

    def measure(file: str) -> tuple[float, float]:
        used.clear()
        start, own = time.process_time(), time.thread_time()
        with mock.patch.object(threading.Thread, "run", counted):
            transcribe(file)
        return time.process_time() - start, max(time.thread_time() - own, *used)

    return measure


def faster_whisper_audio() -> Callable[[str], int]:
    from faster_whisper import decode_audio
    from faster_whisper.vad import get_speech_timestamps

    return lambda file: len(get_speech_timestamps(decode_audio(file)))


def our_classifier(weights: str) -> Callable[[list[str]], int]:
    handler = load_handler("bert_oja_skillless", weights)
    return lambda texts: len(handler({"inputs": texts}))


def bare_tokenizer(weights: str) -> Callable[[list[str]], int]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{weights}/tokenizer.json")
    return lambda texts: len(tokenizer.encode_batch_fast(texts))


def _long_mp3(data: Path) -> Path:
    import av
    import librosa
    import numpy as np

    from bench.speech import read_clips

    file = CACHE / "long-stereo.mp3"
    if not file.exists():
        clips = [librosa.load(clip.file, sr=_MP3_RATE)[0] for clip in read_clips(data, "fr")]
        mono = np.resize(np.concatenate(clips), _MP3_SECONDS * _MP3_RATE)
        frame = av.AudioFrame.from_ndarray(np.stack([mono, 0.8 * mono]), "fltp", "stereo")
        frame.rate = _MP3_RATE
        with av.open(file, "w") as output:
            stream = output.add_stream("mp3", _MP3_RATE)
            output.mux([*stream.encode(frame), *stream.encode(None)])
    return file


def _near_free_bert() -> str:
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    folder = CACHE / "near-free-bert"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    BertForSequenceClassification(BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(folder)
    return str(folder)


def _medians(contenders: list[Contender], task: Any) -> list[float]:
    with started(contenders) as running:
        records = alternate(running, [task] * _RUNS, task)
    return [statistics.median(record.seconds) for record in records.values()]


def _by_thread(file: Path, roots: list[Path]) -> None:
    factory, rows = "bench.host:our_audio_by_thread", []
    contenders = [Contender(str(r), factory, {"root": str(r)}, {"THREADS": "8"}) for r in roots]
    with started(contenders) as running:
        records = alternate(running, [str(file)] * 3 * _RUNS, str(file))
    for root, record in records.items():
        total, busiest = map(statistics.median, zip(*record.replies, strict=True))
        row = {"Checkout": root, "Seconds": f"{statistics.median(record.seconds):.2f}"}
        row |= {"CPU seconds": f"{total:.2f}", "Busiest thread": f"{busiest / total:.0%}"}
        rows.append(row | {"Peak, MB": round(record.peak_megabytes)})
    print_table("13 minutes of stereo mp3 with THREADS=8", rows)


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, nargs="*", default=[], help="other checkouts")
    CACHE.mkdir(parents=True, exist_ok=True)
    _by_thread(_long_mp3(data), [ROOT, *parser.parse_args(arguments).against])
    peer = Contender("faster-whisper", "bench.host:faster_whisper_audio", peer=True)
    audio = _medians([Contender("ours", "bench.host:our_audio"), peer], str(_long_mp3(data)))
    rows = list(dict.fromkeys(row["text"] for row in read_table(data / "jobs" / "sentences.tsv")))
    texts = [f"{n // len(rows)} {rows[n % len(rows)]}" for n in range(_SENTENCES)]
    settings = {"weights": _near_free_bert()}
    names = ("our_classifier", "bare_tokenizer")
    classifying = _medians([Contender(n, f"bench.host:{n}", settings) for n in names], texts)
    work = {
        "13 minutes of stereo mp3, beside faster-whisper's decoding and voice detection": audio,
        f"{_SENTENCES:,} distinct sentences, beside the bare tokenizer": classifying,
    }
    table = [
        {"Work": name, "Ours, s": f"{a:.2f}", "Beside it, s": f"{b:.2f}", "Ratio": f"{a / b:.2f}"}
        for name, (a, b) in work.items()
    ]
    print_table("With a model that costs next to nothing", table)
