"""`playground --url`, before a real nginx that wants a token, as a private endpoint does."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import httpx2 as httpx
import openai
import pytest
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from endpoint_handlers.cli import main
from shared.serving.settings import ServerSettings
from support.audio import SAMPLE, clip_file
from support.gateway import gateway
from support.loopback import Reply, Service, route
from support.pages import button, done
from support.server import wait_until
from support.stand_ins import Transcriber, serving_here

TOKEN, KEY = "the-hub-token", "the-api-key"
PRIVATE = f'if ($http_authorization != "Bearer {TOKEN}") {{ return 401; }}'


@contextlib.contextmanager
def proxied(url):
    command = [sys.executable, "-c", "from endpoint_handlers.cli import main; main()"]
    command += ["playground", "--url", url]
    environment = os.environ | {"ENDPOINT_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process.stdout.readline().strip().removesuffix("/playground")
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def private():
    """It has an API_KEY too, and pads its replies."""
    settings = ServerSettings(api_key=KEY, keepalive_seconds=0.05)
    with (
        mock.patch("support.stand_ins.ServerSettings", return_value=settings),
        serving_here(Transcriber()) as server,
        gateway([urlsplit(server.url).port], directives=PRIVATE) as url,
        proxied(f"{url}/playground") as local,
    ):
        yield SimpleNamespace(url=local, gateway=url, model=server.model)


class Elsewhere(Service):
    """Another site, or an endpoint that answers oddly."""

    status, message, page = 200, "", b""

    @route("GET", "/(playground)?")
    def home(self, request):
        body = {"error": self.message} if self.message else self.page
        return Reply(body, self.status, {"Content-Type": "text/html"})

    @route("GET|POST", "/(v1/realtime|moved)")
    def moved(self, request):
        headers = {
            "Location": f"{self.url}/",
            "Access-Control-Allow-Origin": "*",
            "Set-Cookie": "a=b",
        }
        return Reply({}, 307, headers)


@pytest.mark.long
def test_the_page_streams_and_captions_with_both_keys(private, visit):
    assert httpx.get(f"{private.gateway}/playground").status_code == 401
    page = visit(private)
    page.fill("#key", KEY)
    private.model.allow(0)
    with page.expect_response("**/transcriptions"):
        page.set_input_files("#file", clip_file("en-agent-pass"))
    page.wait_for_timeout(200)  # for a few comments
    private.model.allow()
    done(page)
    button(page, "Live captions").click()
    expect(page.locator("#output")).to_contain_text("Take 2")
    button(page, "Stop").click()
    done(page)
    assert TOKEN not in page.content()


def test_a_page_that_leaves_cancels_its_work_and_a_failure_stays_one(private):
    own = openai.OpenAI(base_url=f"{private.url}/v1", api_key=KEY, max_retries=0)
    create, model = own.audio.transcriptions.with_streaming_response.create, private.model
    model.reset()
    model.allow(0)
    with create(file=SAMPLE, model="any"):
        wait_until(lambda: model.futures)
    wait_until(model.futures[0].cancelled)
    with create(file=SAMPLE, model="any") as reply, pytest.raises(httpx.RemoteProtocolError):
        wait_until(lambda: model.futures[1:])[0].set_exception(ZeroDivisionError())
        reply.read()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.org"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Referer": "https://example.org/page"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example.org", "Origin": "http://rebound.example.org"},
        {"Host": "localhost.example.org"},
    ],
    ids=str,
)
def test_another_sites_request_is_refused(private, headers):
    for method in ("GET", "POST", "OPTIONS"):
        assert httpx.request(method, f"{private.url}/health", headers=headers).status_code == 403
    if "Host" not in headers:
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws{private.url[4:]}/v1/realtime", additional_headers=headers)


@pytest.mark.long
def test_a_real_browser_on_another_site_reaches_nothing(browser):
    with Elsewhere() as endpoint, Elsewhere() as site, proxied(endpoint.url) as local:
        site.page = f"""<iframe src="{local}/playground"></iframe><img src="{local}/playground">
        <script>
        const socket = new WebSocket("ws{local[4:]}/v1/realtime");
        const post = fetch("{local}/moved", {{method: "POST", mode: "no-cors"}});
        window.tried = Promise.allSettled([post, new Promise(end => socket.onclose = end)]);
        </script>""".encode()
        with browser.new_page() as page:
            page.goto(site.url)
            page.evaluate("async () => { await tried; }")
        assert endpoint.calls == [("home", "GET /playground")]  # the command's own

        moved = httpx.get(f"{local}/moved")
        assert not {"location", "set-cookie", "access-control-allow-origin"} & {*moved.headers}
        assert moved.headers["x-frame-options"] == "DENY"
        with pytest.raises(InvalidStatus):
            connect(f"ws{local[4:]}/v1/realtime")
        assert httpx.get(f"{local}/a/%2e%2e/playground").status_code == 400
        assert len(endpoint.called("home")) == 1


@pytest.mark.parametrize(
    ("status", "message", "said"),
    [
        (401, "Who is it?", "Set ENDPOINT_TOKEN"),
        (404, "Not Found", "has no playground"),
        (400, "The endpoint is paused", "no request wakes it"),
        (503, "Starting", "not ready within --wait"),
    ],
)
def test_it_says_why_it_cannot_start(capsys, status, message, said):
    with Elsewhere() as endpoint, pytest.raises(SystemExit):
        endpoint.status, endpoint.message = status, message
        main(["playground", "--url", endpoint.url, "--wait", "0"])
    assert said in capsys.readouterr().err
