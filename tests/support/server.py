"""Real servers on loopback, each in a process of its own."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2 as httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.servers import VLLM_ON_A_CPU, free_port
from endpoint_handlers.project.folders import Folder, list_files
from shared.entry import matches
from support.handlers import ROOT

VLLM_BIN = ROOT / ".venv-vllm" / "bin"
VLLM_ENVIRONMENT = VLLM_ON_A_CPU | {"ENGINE": "vllm"}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    scratch: Path
    http: httpx.Client

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return (self.scratch / "log").read_text()

    def openai(self, api_key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def send_raw(self, path, body, content_type="application/json", length=None, headers=""):
        """A socket on which a request has been sent, or begun, for a test to stall or drop."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        size = f"Content-Length: {length or len(body)}\r\n" if "chunked" not in headers else ""
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {content_type}\r\n"
        connection.sendall(f"{head}{size}{headers}\r\n".encode() + body)
        return connection

    def ready(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200


def form(audio, **fields):
    """A multipart body and its content type."""
    request = httpx.Request("POST", "http://x", files={"file": audio}, data=fields)
    return request.read(), request.headers["content-type"]


@contextlib.contextmanager
def serving(folder, weights=None, command=None, **environment):
    """`python handler.py --serve`, or a command that takes its port from PORT."""
    port = free_port()
    if command is None:
        command = [sys.executable, ROOT / folder / "handler.py", "--serve", "--port", str(port)]
        command += ["--weights", weights] if weights else []
    else:
        environment |= {"PORT": str(port), "INTERFACE": "127.0.0.1"}
    with tempfile.TemporaryDirectory() as name, open(Path(name) / "log", "w") as log:
        (Path(name) / "tmp").mkdir()
        environment = os.environ | {"TMPDIR": f"{name}/tmp"} | environment
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=name)
        key = environment.get("API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=300, headers=headers
        ) as http:
            server = Server(process, port, Path(name), http)
            try:
                wait_until(server.ready, 600)
                yield server
            finally:
                _stop(process)


def echo_server(**environment):
    command = [sys.executable, "-P", ROOT / "tests/support/echo.py"]
    return serving(None, command=command, PYTHONPATH=str(ROOT), **environment)


@contextlib.contextmanager
def started_by_its_script(repo, image, **environment):
    """serve.sh, with the Python of the environment `image`. It may not write into the repo."""
    environment |= {"PATH": f"{image / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": ""}
    before = list_files(repo)
    with serving(None, command=["sh", repo / "serve.sh"], **environment) as server:
        yield server
    assert list_files(repo) == before


def assert_serves_its_sample(server, repo):
    folder = Folder.read(repo)
    reply = server.http.post("/", json=folder.sample_request())
    assert matches(reply.json(), folder.table("smoke")["expect"]), reply.text


def _stop(process):
    children = [] if process.poll() is not None else psutil.Process(process.pid).children(True)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(20)
    for survivor in (process, *children):
        with contextlib.suppress(psutil.NoSuchProcess):
            survivor.kill()
    process.wait()
