"""The `playground` command: an endpoint's own page on loopback, where the token is added."""

import contextlib
import socket
import sys
import threading
import webbrowser

import httpx2 as httpx
import uvicorn

from endpoint_handlers.client.remote import Endpoint, choose_token, parse_url
from endpoint_handlers.console import Failure, note, say
from endpoint_handlers.pauses import stop_if_paused
from endpoint_handlers.playground.forwarding import Forwarder
from endpoint_handlers.playground.options import PlaygroundOptions


def _wake(root: httpx.URL, token: str | None, wait: int) -> None:
    """A wrong token or address is better explained here than in the browser."""
    endpoint = Endpoint(root, token, 1)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    page = root.copy_with(path=f"{root.path.rstrip('/')}/playground")
    request = httpx.Request("GET", page, headers=headers)
    answer = endpoint.send(request)
    stop_if_paused(endpoint.shown, answer.error or "")
    if answer.is_busy or answer.is_cut_off:
        answer = endpoint.persist(request, wait, announce=True)
    if answer.status in (404, 405):
        raise Failure(f"{endpoint.shown} has no playground. Only the project's server has one.")
    endpoint.stop_if_unusable(answer)
    if answer.error is not None:
        raise Failure(f"{endpoint.shown} answered: {answer.message}")


def serve(options: PlaygroundOptions) -> None:
    """Until Ctrl-C."""
    url = parse_url(options.url)
    root = url.copy_with(path=url.path.rstrip("/").removesuffix("/playground").removesuffix("/v1"))
    token = choose_token(root, options.token)
    try:
        listening = socket.create_server(("127.0.0.1", options.port))
    except OSError as error:
        raise Failure(f"Port {options.port} cannot be used: {error}. Change --port.") from None
    with listening, contextlib.suppress(KeyboardInterrupt):
        _wake(root, token, options.wait)
        say(address := f"http://127.0.0.1:{listening.getsockname()[1]}/playground")
        note("Open that address. Programs on this machine can use it too. Ctrl-C stops it.")
        if options.browser and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        config = uvicorn.Config(
            Forwarder(root, token, options.wait),
            lifespan="off",
            log_level="error",
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
        uvicorn.Server(config).run([listening])
