"""What an operator sees in an incident: /metrics and the log."""

import itertools
import json
import shutil
import socket
import subprocess

import httpx2 as httpx
import pytest
from prometheus_client import generate_latest

from shared import stats, values
from shared.errors import RequestError
from shared.serving.metrics import Metrics
from shared.serving.reasons import loggable_reason
from support.audio import SAMPLE
from support.server import wait_until
from support.slow import slow_server

ROUTE = "/v1/audio/transcriptions"
KEY = "Authorization: Bearer open-sesame\r\n"
PRIVATE = "my_diagnosis"


@pytest.fixture(scope="module")
def server():
    settings = {"API_KEY": "open-sesame", "LOG_FORMAT": "json", "STRICT_PARAMETERS": "1"}
    with slow_server(MAX_QUEUE_REQUESTS="1", **settings) as running:
        yield running


def entries(server):
    return [json.loads(line) for line in server.log.splitlines()]


def logged(server, reply):
    def own():
        found = entries(server)
        return [e for e in found if e.get("request") == reply.headers["x-request-id"]]

    wait_until(lambda: any("status" in entry for entry in own()))
    return own()


def test_requests_that_are_turned_away_count_under_their_route_and_not_as_fast_ones(server):
    assert server.http.get("/metrics").text.count('route="/v1/completions",status="429"} 0.0') == 1
    assert httpx.post(f"{server.url}/v1/completions").status_code == 401
    assert httpx.post(f"{server.url}/v1/models/{PRIVATE}").status_code == 401
    with server.send_raw("/", b"{", length=9, headers=KEY):
        wait_until(lambda: server.metric("endpoint_open_requests") == 1)
        assert server.http.post("/v1/completions", json={}).status_code == 429
    wait_until(lambda: server.metric("endpoint_open_requests") == 0)
    for route, status in (("/v1/completions", "401"), ("/v1/completions", "429"), ("other", "401")):
        assert server.metric("endpoint_requests_total", route=route, status=status) == 1
    assert server.metric("endpoint_request_seconds_count", route="/v1/completions") == 0
    assert PRIVATE not in server.log


@pytest.mark.parametrize(
    ("audio", "fields", "reason"),
    [
        (SAMPLE.read_bytes(), {"response_format": PRIVATE}, "response_format must be one of json"),
        (SAMPLE.read_bytes(), {PRIVATE: "1"}, "Unknown parameters: ..."),
        (PRIVATE.encode(), {}, "AudioError at decode.py"),
    ],
    ids=["value", "name", "audio"],
)
def test_a_refusal_is_logged_with_its_reason_and_none_of_the_request(server, audio, fields, reason):
    reply = server.http.post(ROUTE, files={"file": audio}, data=fields)
    (entry,) = logged(server, reply)
    assert (entry["status"], entry["route"]) == (400, ROUTE)
    assert reason in entry["message"] and PRIVATE not in server.log


@pytest.mark.parametrize("quoted", ["secret", "a, got secret", "secret must be x, got y"])
def test_no_part_of_a_message_is_logged_unless_the_code_holds_it(quoted):
    def refuse(way):
        if way == 0:
            raise RequestError(quoted, parameter=quoted.split()[0])
        if way == 1:
            raise RequestError(f"The template says: {quoted}")
        values.to_flag("stream", quoted)

    for way in range(3):
        with pytest.raises(RequestError) as caught:
            refuse(way)
        assert "ecret" not in loggable_reason(caught.value)


def test_every_line_is_json_with_uvicorns_and_a_traceback_among_them(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"nonsense\r\n\r\n")
        connection.recv(12)
    reply = server.http.post("/", json={})
    assert "KeyError" in logged(server, reply)[0]["exception"]
    assert any(entry.get("logger") == "uvicorn.error" for entry in entries(server))
    assert all({"time", "level", "message"} <= entry.keys() for entry in entries(server))


def test_promtool_accepts_the_metrics(server):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    server.http.post(ROUTE, files={"file": SAMPLE.read_bytes()}, data={"prompt": "hurry"})
    assert server.metric("endpoint_build_info", model="slow", commit="unknown") == 1

    class Decoder:
        stats = stats.EngineStats(cache_budget_bytes=1)

    for text in (
        server.http.get("/metrics").content,
        generate_latest(Metrics(Decoder, "a").registry),
    ):
        subprocess.run(["promtool", "check", "metrics"], input=text, check=True)


def test_batches_are_counted_by_size():
    registry = Metrics(object(), "any").registry

    def read():
        buckets = [("_bucket", {"le": bound}) for bound in ("4.0", "6.0", "+Inf")]
        names = (*buckets, ("_sum", {}))
        return [registry.get_sample_value(f"endpoint_batch_size{end}", le) for end, le in names]

    before = read()
    for size in (4, 5, 5000):
        stats.observe_batch(size)
    assert [now - then for now, then in zip(read(), before, strict=True)] == [1, 2, 3, 5009]


def test_a_percentile_is_right_to_within_a_third_up_to_an_hour():
    assert all(1 < b / a < 1.34 for a, b in itertools.pairwise(stats.SECONDS_BUCKETS))
    assert stats.SECONDS_BUCKETS[0] <= 0.005 and stats.SECONDS_BUCKETS[-1] >= 3600
