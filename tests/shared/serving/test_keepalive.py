"""Slow replies through a real nginx that drops a silent connection, as stock clients read them."""

import functools
import io
import json
import math
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from urllib.parse import urlsplit

import av
import httpx2 as httpx
import numpy as np
import openai
import pysubs2
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import TextGenerationError

from support.audio import ENGLISH, RATE, SAMPLE, encode, joined, words
from support.gateway import gateway
from support.server import echo_server, form, serving, wait_until
from support.slow import SAID, WORK, slow_server
from support.speakers import write_stand_in
from support.whisper import TINY

AUDIO = SAMPLE.read_bytes()
ROUTE = "/v1/audio/transcriptions"
FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
TIMEOUT = 0.8 * WORK
GATEWAYS = {
    "defaults": {},
    "always buffering": {"directives": "proxy_ignore_headers X-Accel-Buffering;"},
    "HTTP/1.1": pytest.param({"http_version": "1.1"}, marks=pytest.mark.long),
}


@pytest.fixture(scope="module")
def server():
    with slow_server() as running:
        transcribe(running.url, "srt", "hurry")  # the first request imports what it needs
        yield running


@pytest.fixture(scope="module")
def url(server):
    with gateway([server.port], TIMEOUT) as address:
        yield address


def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def transcribe(url, kind, prompt="", audio=AUDIO, **more):
    create = client(url).audio.transcriptions.create
    return create(file=audio, model="any", response_format=kind, prompt=prompt, **more)


def together(*calls):
    """Each call's result or error."""
    with ThreadPoolExecutor(len(calls)) as pool:
        started = list(map(pool.submit, calls))
    return [one.exception() or one.result() for one in started]


def cues(text, kind):
    """As two subtitle readers find them. FFmpeg is not told the format."""
    with av.open(io.BytesIO(text.encode())) as file:
        found = [bytes(packet).decode().strip() for packet in file.demux() if packet.size]
    assert len(found) == len(pysubs2.SSAFile.from_string(text, kind))
    return found


def text_of(reply, kind):
    if kind in ("srt", "vtt"):
        return " ".join(cues(reply, kind))
    return reply.strip() if kind == "text" else reply.text


@pytest.mark.long
def test_without_it_the_gateway_gives_up():
    with echo_server(KEEPALIVE_SECONDS="0") as silent, gateway([silent.port], 0.2) as url:
        assert httpx.post(url, json={"inputs": "x", "seconds": 0.5}).status_code == 504


@pytest.mark.parametrize("settings", GATEWAYS.values(), ids=GATEWAYS)
def test_each_format_arrives_and_a_late_failure_is_never_a_success(server, settings):
    with gateway([server.port], TIMEOUT, **settings) as url:
        calls = [functools.partial(transcribe, url, kind) for kind in FORMATS]
        failing = [functools.partial(call, "fail") for call in calls]
        results = together(*calls, *failing, functools.partial(plainly, url, "fail"))
    assert [*map(text_of, results, FORMATS)] == [SAID] * len(FORMATS)
    assert all(isinstance(one, openai.APIConnectionError) for one in results[len(FORMATS) : -1])
    assert isinstance(results[-1], IncompleteRead)


def plainly(url, prompt):
    """Text, by a client that takes no gzip."""
    body, kind = form(AUDIO, response_format="text", prompt=prompt)
    with urllib.request.urlopen(
        urllib.request.Request(url + ROUTE, body, {"Content-Type": kind})
    ) as r:
        return r.read()


@pytest.mark.long
def test_padding_is_all_that_differs_and_a_quick_reply_has_none(url):
    slow = together(*(functools.partial(transcribe, url, kind) for kind in ("text", "srt", "vtt")))
    for kind, padded in zip(("text", "srt", "vtt"), slow, strict=True):
        assert padded.split() == transcribe(url, kind, "hurry").split()
    wait_until(lambda: transcribe(url, "text", "hurry") == SAID)


def test_a_second_gateway_cannot_hide_a_failure(url):
    """The inner one closes the outer one's HTTP/1.0 connection as if all were well."""
    with gateway([urlsplit(url).port], TIMEOUT) as outer:
        results = together(*(functools.partial(transcribe, outer, k, "fail") for k in FORMATS))
    assert all(isinstance(one, Exception) for one in results), results


@pytest.mark.long
def test_a_server_that_is_killed_gives_no_success():
    with slow_server() as doomed, gateway([doomed.port]) as url:

        def kill():
            wait_until(lambda: doomed.metric("endpoint_open_requests") == 2 + len(FORMATS))
            time.sleep(2 * WORK)  # so that each reply has begun
            doomed.process.kill()

        _, *results = together(
            kill,
            lambda: plainly(url, "hang"),
            lambda: list(transcribe(url, "json", "hang", stream=True)),
            *(functools.partial(transcribe, url, kind, "hang") for kind in FORMATS),
        )
    assert all(isinstance(one, IncompleteRead | openai.APIConnectionError) for one in results)


def test_streams_and_generated_text(url):
    own, hub = client(url), InferenceClient(url)
    complete = functools.partial(own.completions.create, model="any")
    messages = [{"role": "user", "content": "Hello"}]
    chat = functools.partial(own.chat.completions.create, model="any", messages=messages)
    results = together(
        lambda: list(transcribe(url, "json", stream=True))[-1].text,
        lambda: complete(prompt="Hello").choices[0].text,
        lambda: "".join(one.choices[0].text for one in complete(prompt="Hello", stream=True)),
        lambda: chat().choices[0].message.content,
        lambda: "".join(one.choices[0].delta.content for one in chat(stream=True)),
        lambda: "".join(hub.text_generation("Hello", stream=True)),
        lambda: hub.automatic_speech_recognition(AUDIO).text,
        lambda: httpx.post(url, json={"inputs": "a string"}).json(),
        lambda: text_of(httpx.post(f"{url}/?response_format=vtt", content=AUDIO).text, "vtt"),
    )
    assert results == [SAID] * len(results)


def test_a_late_failure_raises_in_each_client_and_is_counted_as_one(server, url):
    complete, hub = client(url).completions.create, InferenceClient(url)
    before = server.metric("endpoint_requests_total", status="500")
    results = together(
        lambda: complete(model="any", prompt="fail"),
        lambda: list(complete(model="any", prompt="fail", stream=True)),
        lambda: list(hub.text_generation("fail", stream=True)),
        lambda: hub.automatic_speech_recognition(AUDIO, extra_body={"prompt": "fail"}),
    )
    kinds = (openai.APIConnectionError, openai.APIError, TextGenerationError, httpx.HTTPError)
    assert all(map(isinstance, results, kinds)), results
    wait_until(lambda: server.metric("endpoint_requests_total", status="500") == before + 4)


@pytest.mark.long
def test_curl_fails_and_shows_why(server):
    command = ["curl", "-sS", server.url + ROUTE, "-F", f"file=@{SAMPLE}", "-F", "prompt=fail"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode and "ERROR 500" in done.stdout and "ZeroDivisionError" in done.stdout


def test_a_refusal_keeps_its_status_however_long_the_checks_take(server):
    with pytest.raises(openai.BadRequestError):
        transcribe(server.url, "text", "ponder", b"no audio")


def test_padding_never_lands_inside_a_string(server):
    reply = server.http.post("/", json={"inputs": "lazily"})
    assert json.loads(reply.text) == ["x" * 1_500_000] * 3
    assert reply.text.endswith(" ]")


def test_a_client_that_leaves_a_padded_reply_frees_its_place(server):
    with server.send_raw(ROUTE, *form(AUDIO, prompt="hang")) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: server.metric("endpoint_open_requests") == 0)
    assert server.metric("endpoint_requests_total", route=ROUTE, status="499") == 1


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """On one thread, so that the work outlasts KEEPALIVE_SECONDS on any machine."""
    write_stand_in(voices := tmp_path_factory.mktemp("voices") / "voices.graph")
    settings = {"KEEPALIVE_SECONDS": "3", "THREADS": "1", "SPEAKER_MODEL": str(voices)}
    speech, _ = joined(ENGLISH, 1.0)
    repeats = math.ceil(600 * RATE / len(speech))
    mp3 = encode(np.tile(speech, repeats), "mp3", "libmp3lame")
    with serving("whisper_vllm", TINY, **settings) as real, gateway([real.port]) as url:
        yield real, url, mp3, repeats


@pytest.mark.long
@pytest.mark.parametrize("kind", [*FORMATS, "diarized_json"])
def test_ten_minutes_of_mp3(whisper, kind):
    real, url, mp3, repeats = whisper
    said = words(text_of(transcribe(url, kind, audio=mp3), kind))
    assert 0.9 * repeats <= said.count("password") <= repeats
    assert real.metric("endpoint_request_seconds_bucket", route=ROUTE, le="3.0") == 0
