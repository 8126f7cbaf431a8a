"""A small HTTP service on loopback that records its requests, and fails when it is told to."""

import json
import re
import threading
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

DROP = "drop"  # close the connection, having done nothing
LOSE_REPLY = "lose the reply"  # do the work, and then close it


@dataclass
class Request:
    method: str
    path: str
    query: dict
    token: str | None
    body: bytes
    content_type: str | None

    @cached_property
    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    body: object  # bytes, a file's path, or a JSON value
    status: int = 200
    headers: dict = field(default_factory=dict)


class Refusal(Exception):
    def __init__(self, status, message, headers=None):
        self.reply = Reply({"error": message}, status, headers or {})


def route(methods, path):
    def mark(function):
        function.route = re.compile(f"(?:{methods}) {path}")
        return function

    return mark


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        address = urlsplit(self.path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(address.query))
        path, content_type = unquote(address.path), self.headers.get("Content-Type")
        reply = self.server.answer(Request(self.command, path, query, token, body, content_type))
        if reply is None:
            self.close_connection = True
        else:
            self._send(reply)

    def _send(self, reply):
        body = reply.body
        if not isinstance(body, bytes | Path):
            body = json.dumps(body).encode()
        self.send_response(reply.status)
        size = body.stat().st_size if isinstance(body, Path) else len(body)
        for name, value in (reply.headers | {"Content-Length": str(size)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if isinstance(body, bytes):
            self.wfile.write(body)
        else:
            with body.open("rb") as file:
                self.connection.sendfile(file)

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def log_message(self, *arguments):
        pass


class Service:
    """Subclasses answer with methods marked @route. Use it in a `with` block."""

    def __init__(self):
        self.calls = []  # (the method's name, "VERB /path")
        # From a method's name to a status, DROP, LOSE_REPLY, or a function to call first.
        self.faults = {}
        self._routes = {n: f.route for n, f in vars(type(self)).items() if hasattr(f, "route")}
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Connection)
        self._server.answer = self._answer
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def called(self, *names):
        return [line for name, line in self.calls if name in names]

    def _answer(self, request):
        line = f"{request.method} {request.path}"
        for name, pattern in self._routes.items():
            if found := pattern.fullmatch(line):
                with self._lock:
                    self.calls.append((name, line))
                    return self._call(name, request, found.groupdict())
        return Reply({"error": f"No route for {line}"}, 404)

    def _call(self, name, request, parts):
        fault = self.faults.get(name)
        if fault == DROP:
            return None
        if isinstance(fault, int):
            return Reply({"error": "Injected failure"}, fault)
        if callable(fault):
            self.faults.pop(name)()
        try:
            reply = getattr(self, name)(request, **parts)
        except Refusal as refusal:
            reply = refusal.reply
        if fault == LOSE_REPLY:
            return None
        return reply if isinstance(reply, Reply) else Reply(reply)
