"""`run --url`, against the project's server and a stand-in for the default container."""

import socket
import threading
import time
from types import SimpleNamespace

import pytest

from endpoint_handlers.client import remote
from support.bulk import Container, Hfendpoints, handler_of, numbered, rows_of
from support.handlers import ROOT
from support.server import serving
from support.toy import append, write

TOKEN = "a-secret-for-this-test"

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.fixture
def container(lists):
    with Container(handler_of(lists)).serving() as stand_in:
        yield stand_in


@pytest.fixture
def source(tmp_path):
    return numbered(tmp_path / "a.csv", 40)


def test_the_projects_server_with_a_key_and_a_short_queue(run, toy, tmp_path):
    write(tmp_path, {"a.txt": "good\nbad\n" * 10 + "x" * 200})
    limits = {"MAX_QUEUE_REQUESTS": "2", "MAX_CHARACTERS": "100"}
    local = run(toy, "a.txt", status=3, **limits).out
    with serving(toy, API_KEY=TOKEN, PYTHONPATH=str(ROOT), **limits) as server:
        arguments = (toy, "a.txt", "--url", server.url)
        assert "needs a token" in run(*arguments, status=1).err
        stalled = [
            server.send_raw("/", b"{", length=9, headers=f"Authorization: Bearer {TOKEN}\r\n")
            for _ in range(2)
        ]
        threading.Timer(0.5, lambda: [one.close() for one in stalled]).start()
        outcome = run(*arguments, "--concurrency", 2, status=3, ENDPOINT_TOKEN=TOKEN)
        assert " 429 " in server.log
    assert outcome.out.replace(" (HTTP 400)", "") == local


def test_rows_keep_their_order_with_several_requests_in_flight(run, lists, container, source):
    together = threading.Barrier(3, timeout=20)

    def hold(number, data):
        if number in (2, 3, 4):
            together.wait()
        time.sleep(0.1 * ("row 0" in data["inputs"]))

    container.before = hold
    assert run(lists, source, "--url", container.url).out == run(lists, source).out


def test_a_waking_busy_and_flaky_endpoint_is_retried(run, lists, container, source, monkeypatch):
    faults = {1: 503, 2: 502, 3: 503, 6: 429, 8: "drop", 9: 504}
    container.before = lambda number, data: faults.get(number)
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    outcome = run(lists, source, "--url", container.url)
    assert max(pauses) >= 1  # as Retry-After asks
    assert "Waiting up to 900 s" in outcome.err
    assert outcome.out == run(lists, source).out


@pytest.mark.parametrize("as_object", [None, lambda error: error, lambda error: [error]])
def test_errors_with_status_400_or_200(run, lists, container, source, as_object):
    raising = container.handler

    def returning(data):
        try:
            return raising(data)
        except ValueError as error:
            return as_object({"error": str(error)})

    container.handler = returning if as_object else raising
    append(source, "40,refused\n41,fine\n")
    rows = run(lists, source, "--url", container.url, status=3).rows
    assert [row["id"] for row in rows if row["error"]] == ["40"]
    assert rows[40]["error"].startswith("That text is refused")
    assert rows[41]["length"] == "4"
    outcome = run(lists, source, "--url", container.url, "-p", "scale=99", status=1)
    assert ("scale must be" in outcome.err, outcome.out) == (True, "")


@pytest.mark.parametrize("status", [413, 504])
def test_a_request_that_is_too_big_or_slow_is_split(run, lists, container, source, status):
    container.before = lambda number, data: len(data["inputs"]) > 2 and status
    rows = run(lists, source, "--url", container.url).rows
    assert [row["length"] for row in rows] == ["5"] * 10 + ["6"] * 30


def test_an_outage_resumes_unless_the_endpoint_has_changed(run, lists, container, source, tmp_path):
    arguments = (lists, source, "--url", container.url, "--out", "b.csv")
    container.before = lambda number, data: "row 20" in data["inputs"] and 503
    assert "Stopped after 20 rows" in run(*arguments, "--wait", 0, status=1).err
    container.before, same = lambda number, data: None, container.handler
    container.handler = lambda data: same({**data, "parameters": {"scale": 2}})
    assert "the weights changed" in run(*arguments, status=1).err
    container.handler, container.requests = same, []
    run(*arguments)
    assert len(container.requests) == 1 + 5
    assert (tmp_path / "b.csv").read_text() == run(lists, source).out


def test_recordings_go_one_by_one_as_json(run, ears, tmp_path):
    write(tmp_path, {"in/a.m4a": "one", "in/b.webm": "noise", "in/c.wav": "three"})
    with Container(handler_of(ears), speech=True).serving() as stand_in:
        rows = rows_of(run(ears, "in", "--url", stand_in.url, status=3).out, "\t")
    assert [row["text"] for row in rows] == ["one", "", "three"]
    assert rows[1]["error"] == "Invalid or empty audio file (HTTP 400)"


def test_a_server_with_only_the_transcription_route_gets_forms(run, ears, tmp_path):
    write(tmp_path, {"in/a.m4a": "one", "in/b.webm": "noise"})
    with Hfendpoints(handler_of(ears)).serving() as stand_in:
        rows = rows_of(run(ears, "in", "--url", stand_in.url, status=3).out, "\t")
    assert [row["text"] for row in rows] == ["one", ""]
    assert rows[1]["error"] == "Invalid or empty audio file (HTTP 500)"


def test_a_token_is_sent_and_never_printed(run, lists, container, source):
    container.token = TOKEN
    arguments = (lists, source, "--url", container.url)
    outcomes = [
        run(*arguments, ENDPOINT_TOKEN=TOKEN),
        run(*arguments, "--token", f"{TOKEN}\n"),
        run(*arguments, "--token", f"{TOKEN}\nmore", status=1),
        run(*arguments, "--token", f"{TOKEN}-wrong", status=1),
    ]
    assert "refused the token" in outcomes[-1].err
    assert not any(TOKEN in outcome.out + outcome.err for outcome in outcomes)


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("https://a.us-east-1.aws.endpoints.huggingface.cloud", TOKEN),
        ("http://a.us-east-1.aws.endpoints.huggingface.cloud", None),
        ("https://endpoints.huggingface.cloud.example.org", None),
        ("https://a.endpoints.huggingface.cloud@example.org", None),
        ("http://127.0.0.1:8000", None),
        ("https://localhost", None),
        ("http://[::1]", None),
    ],
)
def test_which_hosts_would_get_the_hub_login(monkeypatch, url, token):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert remote.choose_token(remote.parse_url(url), None) == token


def test_a_wrong_address_fails_at_once(run, lists, container, source):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "Could not connect" in run(lists, source, "--url", url, status=1).err
    container.before = lambda number, data: 404
    assert "Check --url" in run(lists, source, "--url", container.url, status=1).err
    assert len(container.requests) == 1


def test_a_paused_endpoint_is_explained(run, lists, container, source, monkeypatch):
    paused = 400, {"error": "The endpoint is paused, ask a maintainer to restart it"}, {}
    monkeypatch.setattr(container, "answer", lambda *request: paused)
    assert "no request wakes it" in run(lists, source, "--url", container.url, status=1).err
