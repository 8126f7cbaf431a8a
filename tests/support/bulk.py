"""Model folders that start at once, and a stand-in for the default container."""

import contextlib
import csv
import email
import io
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl.cell import WriteOnlyCell

from support.toy import write

COMMAND = Path(sys.executable).with_name("endpoint-handlers")

# Its `mates` depend on what shares a request, as a real model's rounding does.
_LISTS = """
import os, time, zlib
from shared.errors import RequestError
from shared.options import Parameters

class EndpointHandler:
    alive = True

    def __init__(self, path):
        print("An engine's chatter")
        if log := os.environ.get("LOADS"):
            with open(log, "a") as stream:
                settings = map(os.environ.get, ("THREADS", "CUDA_VISIBLE_DEVICES"))
                print(os.getpid(), *map(repr, settings), file=stream)

    def __call__(self, data):
        parameters = Parameters(data)
        scale = parameters.number("scale", 1, 0, 10)
        parameters.finish(strict=bool(os.environ.get("STRICT_PARAMETERS")))
        texts = data["inputs"]
        time.sleep(float(os.environ.get("PAUSE", 0)))
        texts = [" & ".join(one.values()) if isinstance(one, dict) else one for one in texts]
        if os.environ.get("STOP_AT") in texts:
            raise KeyboardInterrupt
        if os.environ.get("DIE_AT") in texts:
            self.alive = False
            raise RuntimeError("no more GPU")
        if "refused" in texts:
            raise RequestError("That text is refused")
        if "crash" in texts:
            raise ArithmeticError("overflow")
        mates = zlib.crc32("".join(texts).encode("utf-8", "replace"))
        return [{"length": len(text) * scale, "mates": mates} for text in texts]
"""
# A "recording" holds its own words, one to a second. Its second speaker speaks in capitals.
_EARS = """
import base64, os
from shared.errors import RequestError

class EndpointHandler:
    def __init__(self, path):
        pass

    def __call__(self, data):
        clip = data["inputs"]
        if isinstance(clip, list):
            return [self({**data, "inputs": one}) for one in clip]
        text = (base64.b64decode(clip) if isinstance(clip, str) else clip).decode()
        if text == os.environ.get("STOP_AT"):
            raise KeyboardInterrupt
        if text == "noise":
            raise RequestError("Invalid or empty audio file")
        reply = {"text": text}
        speakers = data["parameters"].get("speakers")
        if speakers or data["parameters"].get("return_timestamps"):
            words = enumerate(text.split())
            reply["chunks"] = [{"text": f" {w}", "timestamp": [n, n + 1]} for n, w in words]
            for chunk in reply["chunks"] if speakers else ():
                chunk["speaker"] = "AB"[chunk["text"].isupper()]
        return reply
"""


def _folder(path, code, smoke, batch):
    manifest = f'[weights]\ndefault = "w"\nsmoke = "w"\n[smoke]\n{smoke}\n[run]\nbatch = {batch}\n'
    files = {"handler.py": code, "endpoint.toml": manifest, "w/model.safetensors": "1"}
    return write(path, files | {"sample.wav": "hello"})


def lists_folder(parent, batch=4, run=""):
    """`run` holds more lines for that table of endpoint.toml."""
    smoke = 'inputs = ["hello"]\nexpect = [{ length = 5 }]'
    return _folder(parent / "lists", _LISTS, smoke, f"{batch}\n{run}")


def ears_folder(parent):
    smoke = 'audio = "sample.wav"\nexpect = { text = "hello" }'
    return _folder(parent / "ears", _EARS, smoke, 2)


def handler_of(folder):
    names = {}
    exec((folder / "handler.py").read_text(), names)
    return names["EndpointHandler"]("")


def numbered(file, count):
    file.write_text("id,text\n" + "".join(f"{n},row {n}\n" for n in range(count)))
    return file


def parquet(file, group=None, **columns):
    """`group` is the most rows in a row group."""
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), file, row_group_size=group)
    return file


def peak_megabytes(*line, **options):
    # A child's peak starts at its parent's size, so a small process stands between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", measure, *line], **options)) / 1024


def workbook(file, **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([_formatted(sheet, *x) if isinstance(x, tuple) else x for x in row])
    book.save(file)


def _formatted(sheet, value, number_format):
    cell = WriteOnlyCell(sheet, value)
    cell.number_format = number_format
    return cell


def sheet_rows(file, title="results"):
    header, *rows = openpyxl.load_workbook(file)[title].values
    return [dict(zip(header, row, strict=True)) for row in rows]


def rows_of(text, separator=","):
    return list(csv.DictReader(io.StringIO(text, newline=""), delimiter=separator))


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (answer := self.server.container.answer(self.path, self.headers, body)) is None:
            self.close_connection = True
            return
        status, reply, headers = answer
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": len(content)}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class Container:
    """The default container's rules for JSON requests, behind the platform's proxy.

    It takes exact content types, calls its handler one request at a time, and answers any
    exception with 400. With `speech`, it decodes base64 itself, and so refuses a list.
    """

    def __init__(self, handler, *, token=None, speech=False):
        self.handler, self.token, self.speech = handler, token, speech
        self.before = lambda number, data: None  # may give a status, or "drop"
        self.requests = []
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def serving(self):
        with ThreadingHTTPServer(("127.0.0.1", 0), _Request) as server:
            server.container, self.url = self, f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()

    def answer(self, path, headers, body):
        given = headers.get("Authorization")
        if self.token and given != f"Bearer {self.token}":
            return 401, {"error": f"Invalid credentials in {given}"}, {}
        if not body:
            return 404, b"Not Found", {"Content-Type": "text/plain"}
        if headers["Content-Type"] not in ("application/json", "application/json; charset=UTF-8"):
            return 400, {"error": "Content type is not supported"}, {}
        if headers.get("Accept", "*/*") not in ("*/*", "application/json"):
            return 400, {"error": "Accept type is not supported"}, {}
        data = json.loads(body)
        self.requests.append(data)
        if fault := self.before(len(self.requests), data):
            retry = {"Retry-After": "1"} if fault == 429 else {}
            return None if fault == "drop" else (fault, {"error": "Not now"}, retry)
        if "inputs" not in data or (self.speech and not isinstance(data["inputs"], str)):
            return 400, {"error": "Bad inputs"}, {}
        try:
            with self._turn:
                return 200, self.handler(data), {}
        except Exception as error:
            return 400, {"error": str(error)}, {}


class Hfendpoints(Container):
    """The original whisper_vllm's server: one route, five fields, and errors in plain text."""

    def answer(self, path, headers, body):
        plain = {"Content-Type": "text/plain"}
        if path != "/api/v1/audio/transcriptions":
            return 404, b"", plain
        form = email.message_from_bytes(
            f"Content-Type: {headers['Content-Type']}\n\n".encode() + body
        )
        fields = {
            part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
            for part in form.get_payload()
        }
        if fields.keys() - {"file", "language", "prompt", "temperature", "response_format"}:
            return 403, b"Unknown field", plain
        try:
            return 200, self.handler({"inputs": fields["file"], "parameters": {}}), {}
        except Exception as error:
            return 500, str(error).encode(), plain
