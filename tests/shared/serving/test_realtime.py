"""The live route's door and limits, on a real server whose engine only describes its chunks."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import quote

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from endpoint_handlers.cli import main
from endpoint_handlers.live import sources
from shared.cancellation import Cancellation
from shared.serving import live_load
from support.audio import ENGLISH, RATE, clip_file, joined, samples, silence, words
from support.handlers import ROOT
from support.live import (
    CLEAR,
    COMMIT,
    append,
    connected,
    described_server,
    encoded,
    only,
    read_until,
    send,
    transcripts,
    update,
)
from support.realtime import RATES, speak
from support.server import wait_until

KEY = "s3cret/key="
CLIP = samples("en-all-circuits-busy-now")
TURN = append(CLIP), append(silence(1))
LISTEN = [sys.executable, "-c", "from endpoint_handlers.cli import main; main()", "listen"]
LIMITS = {"MAX_LIVE_SESSIONS": "3", "MAX_LIVE_MESSAGE_MB": "1", "SEND_TIMEOUT_SECONDS": "1"}


@pytest.fixture(scope="module")
def started():
    with described_server(API_KEY=KEY, CORS_ORIGINS="https://app.test", **LIMITS) as server:
        yield server


@pytest.fixture
def server(started):
    """Each test must leave nothing held."""
    yield started
    wait_until(lambda: is_free(started), 10)
    assert "s3cret" not in started.log


def is_free(server):
    names = ("live_sessions", "open_requests", "open_bytes", "sequences_running")
    return not any(server.metric(f"endpoint_{name}") for name in names)


def refusal(server, query="", **options):
    with pytest.raises(InvalidStatus) as caught, connected(server, query, **options):
        pass
    response = caught.value.response
    assert json.loads(response.body)["error"]["message"] and response.headers["x-request-id"]
    return response.status_code


def until_closed(client):
    events = []
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            events.append(json.loads(client.recv(30)))
    return events, closed.value.rcvd.code


def test_the_key_comes_as_a_header_or_a_subprotocol(server):
    def browser(key):
        protocols = ["realtime", f"openai-insecure-api-key.{quote(key, safe='')}"]
        return {"additional_headers": {}, "subprotocols": protocols}

    assert refusal(server, additional_headers={}) == 401
    assert refusal(server, additional_headers={"Authorization": f"Bearer {KEY}x"}) == 401
    assert refusal(server, **browser(f"{KEY}x")) == 401
    with connected(server, "intent=transcription&model=any", **browser(KEY)) as client:
        assert client.subprotocol == "realtime" and "s3cret" not in str(client.response.headers)
    assert server.metric("endpoint_requests_total", status="401") == 3


@pytest.mark.parametrize(
    ("key", "status"), [(KEY, 101), (f"{KEY}x", 401), ('s3cret "é"', 401), ("s3cret,,", 401)]
)
def test_a_key_that_is_no_valid_subprotocol_is_not_echoed(server, key, status):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    headers["Sec-WebSocket-Key"] = "AAAAAAAAAAAAAAAAAAAAAA=="
    headers["Sec-WebSocket-Protocol"] = f"realtime, openai-insecure-api-key.{key}"
    with contextlib.closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request("GET", "/v1/realtime", headers=headers)
        reply = connection.getresponse()
        assert "s3cret" not in f"{reply.headers}{reply.read()}"
        assert reply.status == status


def test_a_page_must_be_the_servers_own_or_listed(server):
    for origin in (server.url, "https://app.test"):
        with connected(server, origin=origin):
            pass
    for origin in ("https://other.test", "http://127.0.0.1:1", "null"):
        assert refusal(server, origin=origin) == 403


def test_sessions_are_limited_and_counted(server):
    before = server.metric("endpoint_requests_total", route="/v1/realtime", status="101")
    with connected(server), connected(server), connected(server) as client:
        assert refusal(server) == 429
        assert server.metric("endpoint_live_sessions") == 3
        assert server.metric("endpoint_open_requests") == 3
        seconds = server.metric("endpoint_audio_seconds_total")
        send(client, *TURN)
        read_until(client, "completed")
    assert 1.5 < server.metric("endpoint_audio_seconds_total") - seconds < 3
    assert server.metric("endpoint_live_final_seconds_count")
    wait_until(lambda: server.metric("endpoint_requests_total", status="101") == before + 3)
    assert refusal(server, "language=xx") == 400
    assert server.http.get("/v1/realtime").status_code == 426


def test_a_bad_event_or_a_failed_turn_does_not_end_the_session(server):
    with connected(server) as client:
        for message in ("{", "[]", b"\0\0", "[" * 400_000, '{"type": "\\ud800"}'):
            client.send(message)
        send(client, COMMIT | {"event_id": "mine"})
        errors = [event["error"] for event in read_until(client, "error", 6)]
        assert {error["type"] for error in errors} == {"invalid_request_error"}
        assert errors[-1]["event_id"] == "mine"
        assert errors[-1]["code"] == "input_audio_buffer_commit_empty"
        for prompt in ("fail", ""):
            send(client, update(transcription={"prompt": prompt}), *TURN)
        (failed,) = only(read_until(client, "completed"), "failed")
        assert failed["error"]["type"] == "server_error"


def test_a_message_over_the_limit_closes_the_session(server):
    with connected(server) as client:
        with contextlib.suppress(ConnectionClosed):
            send(client, append(silence(30)))
        wait_until(lambda: is_free(server))


def test_a_client_that_vanishes_frees_its_work(server):
    with connected(server, "prompt=hang") as client:
        send(client, *TURN, *TURN)
        read_until(client, "committed", 2)
        wait_until(lambda: server.metric("endpoint_sequences_running") == 1)
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.socket.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: is_free(server))


def test_a_client_that_stops_reading_is_dropped_and_delays_no_one(server):
    with connected(server, "prompt=hang", max_queue=1) as deaf, connected(server) as other:
        send(deaf, *TURN, *TURN)
        send(other, *TURN)
        assert transcripts(read_until(other, "completed"))[0].startswith("priority 1")
        wait_until(lambda: server.metric("endpoint_live_sessions") == 1)
        wait_until(lambda: not server.metric("endpoint_sequences_running"))


@pytest.mark.parametrize("events", [TURN, [{"type": "junk" * 500}]], ids=["speech", "junk"])
def test_a_flood_is_dropped_with_its_work(server, events):
    with connected(server, "prompt=hang", max_queue=None) as client:
        with pytest.raises(ConnectionClosed):
            while True:
                send(client, *events)
        received, code = until_closed(client)
    assert (received[-1]["error"]["code"], code) == ("input_audio_buffer_full", 1008)


def test_a_sender_far_ahead_of_real_time_goes_last(server):
    with connected(server) as client:
        send(client, update(turn_detection=None), *[append(CLIP[: RATE // 2]), COMMIT] * 60)
        texts = transcripts(read_until(client, "completed", 60))
    assert texts[0].startswith("priority 1") and texts[-1].startswith("priority -2")


def test_a_final_takes_a_partials_slot(server):
    with connected(server, "prompt=hang") as talker, connected(server) as other:
        dropped = server.metric("endpoint_live_partials_total", outcome="dropped")
        send(talker, append(CLIP))
        wait_until(lambda: server.metric("endpoint_sequences_running"))
        send(other, *TURN)
        read_until(other, "completed")
        wait_until(lambda: not server.metric("endpoint_sequences_running"))
        assert server.metric("endpoint_live_partials_total", outcome="dropped") == dropped + 1


def test_sessions_take_turns_at_partial_decodings():
    slots, wakes = live_load.PartialSlots(1), [asyncio.Event() for _ in range(3)]
    slots.add(final := live_load.SlotClaim(live_load.FINAL_PRIORITY, Cancellation()))
    assert not any(map(slots.has_room, [*wakes, wakes[0]]))
    slots.remove(final)
    assert [wake.is_set() for wake in wakes] == [True, False, False]


def test_idleness_and_sigterm_complete_the_open_turn_and_close():
    with described_server(LIVE_IDLE_SECONDS="1", MAX_QUEUE_REQUESTS="1") as server:
        with connected(server) as client:
            assert refusal(server) == server.http.post("/", json={}).status_code == 429
            send(client, append(CLIP[:RATE]))
            events, code = until_closed(client)
            assert len(transcripts(events)) == 1 and code == 1000
        wait_until(lambda: is_free(server))
        with connected(server) as client:
            send(client, append(CLIP[:RATE]))
            read_until(client, "speech_started")
            server.process.send_signal(signal.SIGTERM)
            with pytest.raises(ConnectionClosed):
                while True:  # a microphone does not stop
                    send(client, append(CLIP[RATE : RATE + 320]))
                    time.sleep(0.02)
            events, code = until_closed(client)
            assert len(transcripts(events)) == 1 and code == 1001
        server.process.wait(10)
        assert "Traceback" not in server.log


def listen(server, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["listen", "--url", server.url, "--token", KEY, *map(str, arguments)])
    return stopped.value.code


def test_listen_sends_a_file(server, tmp_path):
    """From another folder, and with no shared/ on the path, as the installed command runs."""
    command = [*LISTEN, "--url", server.url, "--events", clip_file("en-all-circuits-busy-now")]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "scripts"), "ENDPOINT_TOKEN": KEY}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path, env=environment) as run:
        events = list(map(json.loads, run.stdout))
    assert run.returncode == 0
    (line,) = transcripts(events)
    assert line.startswith("priority 1 sum")


def test_listen_waits_until_each_message_of_a_file_is_due(server, monkeypatch):
    pauses = []  # the clock moves only by these
    clock = SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append)
    monkeypatch.setattr(sources, "time", clock)
    assert not listen(server, clip_file("en-all-circuits-busy-now"))
    assert sum(pauses) == pytest.approx(len(CLIP) / RATE, abs=0.01) and max(pauses) < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--token", "wrong"], "Set ENDPOINT_TOKEN"),
        (["-p", "language=xx"], "language must be one of en, fr"),
        (["--silence", -1], "silence_duration_ms must be"),
    ],
)
def test_listen_says_why_it_was_refused(server, capsys, arguments, message):
    assert listen(server, clip_file("en-agent-pass"), *arguments) == 1
    assert message in capsys.readouterr().err


def test_listen_takes_a_pipe_and_ctrl_c_completes_the_open_turn(server):
    command = [*LISTEN, "--url", f"{server.url}/v1", "--token", KEY, "--format", "pcmu", "--events"]
    # A test run that was started in the background ignores Ctrl-C, and so would its children.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    signal.signal(signal.SIGINT, before)
    with process:
        process.stdin.write(encoded(CLIP[:RATE], "audio/pcmu", 8000))
        process.stdin.flush()
        next(line for line in process.stdout if b"speech_started" in line)
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert len(transcripts(map(json.loads, process.stdout))) == 1
        assert process.wait(10) == 0


@pytest.mark.long
@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("name", RATES)
def test_whisper_hears_every_format_at_its_real_pace(served, name, commits):
    names = ["en-conf-onlyperson", "en-conf-leaderhasleft"]
    clips = [joined([one], 0 if commits else 1)[0] for one in names]
    events = speak(served("whisper_vllm"), clips, name, commits=commits, keywords=["leader"])
    assert list(map(words, transcripts(events))) == [words(ENGLISH[one]) for one in names]


@pytest.mark.long
@pytest.mark.parametrize("detection", [{}, None])
def test_whisper_loses_no_word_of_unbroken_speech(served, detection):
    with connected(served("whisper_vllm"), "language=en") as client:
        settings = update(turn_detection=detection)
        settings["session"]["include"] = ["item.input_audio_transcription.logprobs"]
        send(client, settings, append(joined(list(ENGLISH) * 4, 0)[0]), COMMIT, CLEAR)
        events = read_until(client, "cleared")
        events += read_until(client, "completed", len(only(events, "committed")))
    assert words(" ".join(transcripts(events))) == words(" ".join(ENGLISH.values())) * 4
    for event in only(events, "completed"):
        assert "".join(one["token"] for one in event["logprobs"]).strip() == event["transcript"]


@pytest.mark.long
@pytest.mark.parametrize("detection", [{}, None])
def test_an_hours_session_has_flat_memory(detection):
    audio = encoded(joined(list(ENGLISH), 1)[0], rate=24_000)  # 15 s
    messages = [json.dumps(append(audio[at : at + 4800])) for at in range(0, len(audio), 4800)]
    with described_server(UNPACED="1") as server, connected(server, max_queue=None) as client:
        send(client, update(format={}, turn_detection=detection))
        process, megabytes = psutil.Process(server.process.pid), []
        for _ in range(3600 * 48_000 // len(audio) + 1):
            for message in messages:
                client.send(message)
            send(client, update())
            read_until(client, "updated")
            megabytes.append(process.memory_info().rss / 2**20)
    print(f"After 5 minutes {megabytes[20]:.1f} MB, and after 60 {megabytes[-1]:.1f} MB")
    assert max(megabytes[-20:]) - max(megabytes[:20]) < 10
