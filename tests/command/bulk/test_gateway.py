"""`run --url` with a real model, through a real nginx."""

import json
import random
import threading

import jiwer
import numpy as np
import pytest

from support import audio, speakers
from support.audio import ENGLISH
from support.containers import DefaultContainer
from support.gateway import gateway
from support.server import serving, wait_until
from support.whisper import TINY

pytestmark = pytest.mark.long

_ONE_THREAD = {"THREADS": "1", "OMP_NUM_THREADS": "1", "KEEPALIVE_SECONDS": "3"}


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Eleven minutes of 48 kHz stereo, with what is said and who says each line."""
    draw = random.Random(0)
    lines = [(("ann", "bob")[n % 2], draw.choice([*ENGLISH])) for n in range(200)]
    samples, spans = speakers.conversation(lines)
    file = tmp_path_factory.mktemp("talk") / "talk.wav"
    file.write_bytes(audio.wav(np.stack([samples] * 2, 1), 48_000))
    assert spans[-1][1] > 600
    return file, " ".join(ENGLISH[clip] for _, clip in lines), spans


def error_rate(said, reply):
    return 100 * jiwer.wer(*(" ".join(audio.words(text)) for text in (said, reply["text"])))


def transcribed(run, file, *options):
    return json.loads(
        run("whisper_vllm", file, "--format", "json", "-p", "language=en", *options).out
    )


def test_speakers_from_our_server_and_words_from_the_default_container(run, talk, tmp_path):
    file, said, spans = talk
    local = error_rate(said, transcribed(run, file, "--weights", TINY))
    with serving(
        "whisper_vllm", TINY, SPEAKER_MODEL=speakers.embedding_model(tmp_path), **_ONE_THREAD
    ) as server:
        with gateway([server.port], body_megabytes=5) as url:
            reply = transcribed(run, file, "--url", url, "-p", "speakers=true")
        assert error_rate(said, reply) < local + 0.5
        lines = np.searchsorted(
            [end for _, end in spans], [np.mean(c["timestamp"]) for c in reply["chunks"]]
        )
        right = [
            one["speaker"] == "AB"[n % 2] for n, one in zip(lines, reply["chunks"], strict=True)
        ]
        assert np.mean(right) > 0.95
    with (
        serving("whisper_vllm", TINY, **_ONE_THREAD | {"KEEPALIVE_SECONDS": "0"}) as server,
        DefaultContainer(server) as container,
        gateway([container.url.rpartition(":")[2]]) as url,
    ):
        assert error_rate(said, transcribed(run, file, "--url", url)) < local + 0.5


def test_a_replica_that_is_killed_costs_only_its_pieces_in_flight(run, talk, monkeypatch):
    monkeypatch.setattr("endpoint_handlers.client.speech.sender._PIECE_SECONDS", 60)
    with (
        serving("whisper_vllm", TINY, **_ONE_THREAD) as first,
        serving("whisper_vllm", TINY, **_ONE_THREAD) as second,
        gateway([first.port, second.port]) as url,
    ):

        def answered(server):
            return server.metric("endpoint_requests_total", route="/", status="200")

        arguments = talk[0], "--url", url, "--concurrency", 2
        whole = transcribed(run, *arguments)
        before, lost = [answered(first), answered(second)], []

        def kill():
            wait_until(lambda: answered(second) >= before[1] + 3, 300)
            lost.append(answered(second))
            second.process.kill()

        threading.Thread(target=kill, daemon=True).start()
        assert transcribed(run, *arguments)["text"] == whole["text"]
        assert min(before) > 2 and lost
        assert answered(first) + lost[0] - 2 * sum(before) <= 2
