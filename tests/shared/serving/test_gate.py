"""Limits, keys and shutdown, around a handler whose speed the test controls."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx
import openai
import pytest

from shared.errors import StartupError
from shared.serving.inference import lazy_or_plain
from shared.serving.settings import ServerSettings
from support.server import echo_server, wait_until

MEBIBYTE = 1024 * 1024
LIMITS = {
    "MAX_BODY_MB": "2",
    "MAX_QUEUE_MB": "3",
    "MAX_QUEUE_REQUESTS": "2",
    "UPLOAD_TIMEOUT_SECONDS": "2",
    "API_KEY": "open-sesame",
    "CORS_ORIGINS": "https://App.example.org/, http://localhost:3000",
}
KEY = "Authorization: Bearer open-sesame\r\n"


@pytest.fixture(scope="module")
def running():
    with echo_server(**LIMITS) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    wait_until(lambda: running.metric("endpoint_open_requests") == 0)
    assert running.metric("endpoint_open_bytes") == 0


def test_the_query_string_gives_parameters_unless_the_body_has_them(server):
    assert server.http.post("/?a=1", json={"inputs": "x"}).json() == {"inputs": "x", "a": "1"}
    body = {"inputs": "x", "parameters": {"b": 2}}
    assert server.http.post("/predict?a=1", json=body).json() == {"inputs": "x", "b": 2}


@pytest.mark.parametrize("body", [b"", b"{", b"[1]", b"\xff", b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    reply = server.http.post("/", content=body)
    assert reply.status_code == 400
    assert "JSON" in reply.json()["error"]


def test_a_fault_is_a_500_with_an_id_that_finds_it_in_the_log(server):
    reply = server.http.post("/", json={"inputs": ""}, headers={"x-request-id": "a b"})
    assert reply.status_code == 500
    assert f"[{reply.headers['x-request-id']}] A request failed" in server.log
    assert " " not in reply.headers["x-request-id"]
    assert server.metric("endpoint_requests_total", route="/", status="500") == 1


def test_the_key_guards_all_but_health_and_docs(server):
    for path, status in {"/health": 200, "/docs": 200, "/metrics": 401}.items():
        assert httpx.get(server.url + path).status_code == status
    assert httpx.post(server.url, json={"inputs": "x"}).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        server.openai("wrong").models.list()
    assert [model.id for model in server.openai("open-sesame").models.list()] == ["echo"]
    assert "sesame" not in server.log


def test_the_root_leads_to_the_playground_with_no_key(server):
    reply = httpx.get(server.url, follow_redirects=True)
    assert (reply.status_code, reply.url.path) == (200, "/playground")


def test_one_model_can_be_looked_up(server):
    models = server.openai("open-sesame").models
    assert [models.retrieve("echo")] == list(models.list())
    with pytest.raises(openai.NotFoundError, match="has only echo"):
        models.retrieve("lab/other")


def test_only_the_listed_origins_may_call_and_they_can_read_a_refusal(server):
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for origin, allowed in {"https://app.example.org": True, "https://example.org": False}.items():
        preflight = httpx.options(server.url, headers={"Origin": origin, **asks})
        refusal = httpx.post(server.url, headers={"Origin": origin})
        assert (preflight.is_success, refusal.status_code) == (allowed, 401)
        assert (refusal.headers.get("access-control-allow-origin") == origin) == allowed


def test_no_origin_is_allowed_by_default_and_a_mistyped_one_stops_start_up(monkeypatch):
    assert not ServerSettings.from_env().cors_origins
    monkeypatch.setenv("CORS_ORIGINS", "example.org")
    with pytest.raises(StartupError, match="CORS_ORIGINS must list origins"):
        ServerSettings.from_env()


def test_a_subclass_that_changes_the_call_is_not_bypassed():
    class Ours:
        def lazy_reply(self, data):
            return "lazy"

    class Theirs(Ours):
        def __call__(self, data):
            return "changed"

    assert (lazy_or_plain(Ours())({}), lazy_or_plain(Theirs())({})) == ("lazy", "changed")


def test_an_unknown_route_has_its_familys_error_shape(server):
    assert server.http.post("/v1/nothing").json()["error"]["type"] == "invalid_request_error"
    assert server.http.post("/nothing").json() == {"error": "Not Found"}


def test_a_large_body_is_refused_before_it_has_all_come(server):
    with server.send_raw("/", b"", length=3 * MEBIBYTE, headers=KEY) as declared:
        assert declared.recv(12) == b"HTTP/1.1 413"
    endless = b"%x\r\n" % (9 * MEBIBYTE) + bytes(3 * MEBIBYTE)
    with server.send_raw("/", endless, headers=KEY + "Transfer-Encoding: chunked\r\n") as chunked:
        assert chunked.recv(12) == b"HTTP/1.1 413"


def test_a_stalled_upload_times_out(server):
    with server.send_raw("/", b"{", length=100, headers=KEY) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("sizes", [[10, 10], [2 * MEBIBYTE]], ids=["requests", "bytes"])
def test_a_full_queue_says_when_to_retry(server, sizes):
    held = [server.send_raw("/", b"{", length=size, headers=KEY) for size in sizes]
    wait_until(lambda: server.metric("endpoint_open_requests") == len(sizes))
    body = json.dumps({"inputs": "x" * (MEBIBYTE + 1)})
    reply = server.http.post("/", content=body)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    assert server.http.get("/health").status_code == 200
    for connection in held:
        connection.close()
    wait_until(lambda: server.metric("endpoint_open_requests") == 0)
    assert server.http.post("/", content=body).status_code == 200


def test_a_dead_model_fails_health_and_a_shutdown_finishes_work_in_flight():
    with echo_server(**LIMITS) as server, ThreadPoolExecutor(1) as pool:
        assert server.http.head("/health").status_code == 200
        server.http.post("/", json={"inputs": "die"})
        assert server.http.get("/health").status_code == 503
        slow = pool.submit(server.http.post, "/", json={"inputs": "slow", "seconds": 1.5})
        wait_until(lambda: server.metric("endpoint_open_requests") == 1)
        server.process.terminate()
        assert slow.result().json() == {"inputs": "slow"}
        server.process.wait(20)
