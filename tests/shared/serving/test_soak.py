import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from support.audio import ENGLISH, clip_file, joined, noise, samples, wav, words
from support.server import form, serving, wait_until

pytestmark = pytest.mark.long

ROUTE = "/v1/audio/transcriptions"
KINDS = {"good": 2, "noise": 2, "broken": 6, "oversized": 3, "mid-upload": 6, "mid-stream": 1}
SPOOLED = wav(noise(40))  # over a megabyte, so that the form parser uses a temporary file
LONG = wav(joined(list(ENGLISH) * 3, 1)[0])


def one_request(server, number):
    draw = random.Random(number)
    (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
    name = draw.choice(list(ENGLISH))
    if kind == "mid-upload":
        body, content_type = form(SPOOLED)
        server.send_raw(ROUTE, body[: draw.randrange(len(body))], content_type, len(body)).close()
    elif kind == "mid-stream":
        with server.send_raw(ROUTE, *form(LONG, stream="true")) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
    else:
        file, status = {
            "good": (clip_file(name).read_bytes(), 200),
            "noise": (SPOOLED, 200),
            "broken": (b"RIFF" + draw.randbytes(draw.randrange(5000)), 400),
            "oversized": (wav(samples()) + bytes(3 * 1024 * 1024), 413),
        }[kind]
        headers = {"x-request-id": f"soak-{number}"}
        reply = server.http.post(ROUTE, files={"file": file}, headers=headers)
        assert (reply.status_code, reply.headers["x-request-id"]) == (status, f"soak-{number}")
        if status == 200:
            assert words(reply.json()["text"]) == (words(ENGLISH[name]) if kind == "good" else [])
    return kind


def test_two_thousand_mixed_requests():
    with serving("whisper_vllm", MAX_BODY_MB="3") as server, ThreadPoolExecutor(8) as pool:
        process, temporary = psutil.Process(server.process.pid), server.scratch / "tmp"
        files_before = set(temporary.rglob("*"))
        kinds, megabytes = Counter(), []
        for start in range(0, 2000, 400):
            kinds.update(pool.map(lambda n: one_request(server, n), range(start, start + 400)))
            wait_until(lambda: server.metric("endpoint_open_requests") == 0)
            megabytes.append(process.memory_info().rss >> 20)
        print(f"{dict(kinds)}; resident MB after each 400: {megabytes}")
        assert server.metric("endpoint_requests_total", status="500") == 0
        assert "Traceback" not in server.log
        assert megabytes[-1] < megabytes[1] * 1.1
        assert set(temporary.rglob("*")) == files_before
        descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
        assert not [one for one in descriptors if one.resolve().is_relative_to(temporary)]


@pytest.mark.parametrize("folder", ["whisper_vllm", "custom_gpt", "bert_oja_skillless"])
def test_schemathesis_finds_no_500(folder, tmp_path):
    limits = {"MAX_NEW_TOKENS": "32", "MAX_TOTAL_TOKENS": "256"}
    with serving(folder, **limits) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        options = ["--checks", "not_a_server_error", "--max-examples", "60", "--seed", "1"]
        run = subprocess.run(command + options, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-3000:]
        assert server.metric("endpoint_requests_total") > 50
        assert server.metric("endpoint_requests_total", status="500") == 0
