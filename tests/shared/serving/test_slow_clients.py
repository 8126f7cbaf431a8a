"""A client that is slow holds neither the server's memory nor its shutdown."""

import contextlib
import json
import socket
import threading
import time

import pytest

from support.server import echo_server, wait_until

TIMEOUTS = {"SEND_TIMEOUT_SECONDS": "2", "UPLOAD_TIMEOUT_SECONDS": "2"}
DROPPED = "Dropping a client"


def ask(server, repeats, path="/"):
    """A connection with a reply of this many kilobytes on its way."""
    request = {
        "inputs": "x" * 1000,
        "prompt": "x" * 1000,
        "repeats": repeats,
        "stream": path != "/",
    }
    return server.send_raw(path, json.dumps(request).encode())


@contextlib.contextmanager
def trickling(step):
    """Take one small step after another, never stalling, until the connection ends."""
    done = threading.Event()

    def go():
        with contextlib.suppress(OSError):
            while not done.wait(0.1):
                step()

    thread = threading.Thread(target=go)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.fixture(scope="module")
def running():
    with echo_server(**TIMEOUTS) as server:
        yield server


@pytest.mark.parametrize("path", ["/", "/v1/completions"])
def test_a_reader_that_has_stalled_is_dropped(running, path):
    earlier = running.log.count(DROPPED)
    with ask(running, 50_000, path):
        wait_until(lambda: running.log.count(DROPPED) > earlier)
        wait_until(lambda: running.metric("endpoint_open_requests") == 0)


def test_a_reader_that_is_slow_gets_the_whole_reply(running):
    with ask(running, 20_000) as connection:
        for _ in range(40):  # twice the timeout, and less than the kernel's buffer
            connection.recv(20_000, socket.MSG_WAITALL)
            time.sleep(0.1)
        ending = b""
        while not ending.endswith(b"}\r\n0\r\n\r\n"):
            more = connection.recv(1_000_000)
            assert more, running.log
            ending = (ending + more)[-20:]


def test_no_slow_client_holds_a_shutdown_and_work_in_flight_finishes():
    with echo_server(**TIMEOUTS) as server, contextlib.ExitStack() as stack:
        keep = stack.enter_context
        reader = keep(ask(server, 200_000))
        keep(trickling(lambda: reader.recv(50_000)))
        uploader = keep(server.send_raw("/", b"{", length=1_000_000))
        keep(trickling(lambda: uploader.send(b" ")))
        headers = keep(socket.create_connection(("127.0.0.1", server.port)))
        headers.sendall(b"POST / HTTP/1.1\r\nX-Slow: ")
        keep(trickling(lambda: headers.send(b"a")))
        # The work outlasts both timeouts, and so does the wait for each stalled reader's reply.
        worker = keep(server.send_raw("/", b'{"inputs": "slow", "seconds": 6}'))
        keep(server.send_raw("/", b'{"inputs": "xxxxxxxxxx", "seconds": 4, "repeats": 1000000}'))
        wait_until(lambda: server.metric("endpoint_open_requests") == 4)
        keep(ask(server, 50_000, "/v1/completions"))
        wait_until(lambda: server.metric("endpoint_open_requests") == 5)

        server.process.terminate()
        server.process.wait(60)
        assert worker.makefile("rb").read().endswith(b'{"inputs":"slow"}')
        assert server.log.count(DROPPED) == 3
        assert "POST / 408" in server.log
