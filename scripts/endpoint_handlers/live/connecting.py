"""Open /v1/realtime, waiting for an endpoint that is asleep, busy or restarting."""

from typing import Any

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_delay,
    wait_exponential,
)
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from endpoint_handlers.client.parameters import form_fields
from endpoint_handlers.client.remote import (
    choose_token,
    error_message,
    parse_url,
    safe_message,
    shown_url,
)
from endpoint_handlers.console import Failure, note
from endpoint_handlers.pauses import stop_if_paused

_ADVICE = {
    401: "Set ENDPOINT_TOKEN.",
    403: "Check --url and the token. Only a speech model on the project's server has this route.",
    404: "Check --url. Only a speech model on the project's server has this route.",
}
_BUSY = (429, 502, 503, 504)
_BACK_OFF = wait_exponential(multiplier=0.25, max=5)


class _NotReady(Exception):
    pass


class Connector:
    def __init__(self, url: str, token: str | None, parameters: dict[str, Any], wait: int) -> None:
        """`url` is the server's root, its /v1 or the route itself."""
        text = url.strip()
        address = parse_url(f"http{text[2:]}" if text.startswith("ws") else text)
        self._token = choose_token(address, token)
        root = address.path.rstrip("/").removesuffix("/realtime").removesuffix("/v1")
        scheme = address.scheme.replace("http", "ws")
        address = address.copy_with(scheme=scheme, path=f"{root}/v1/realtime")
        self._address = str(address.copy_merge_params(form_fields(parameters)))
        self._shown, self._wait, self._reached = shown_url(address), wait, False

    def connect(self) -> ClientConnection:
        def announce(state: RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                note(f"Waiting up to {self._wait} s for the endpoint: {state.outcome.exception()}")

        retrying = Retrying(
            retry=retry_if_exception_type(_NotReady),
            wait=_BACK_OFF,
            stop=stop_after_delay(self._wait),
            before_sleep=announce,
            reraise=True,
        )
        try:
            return retrying(self._attempt)
        except _NotReady as last:
            raise Failure(f"{self._shown} was not ready within --wait: {last}") from None

    def _attempt(self) -> ClientConnection:
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        try:
            socket = connect(self._address, additional_headers=headers)
        except InvalidStatus as refusal:
            self._reached, response = True, refusal.response
            stop_if_paused(self._shown, response.body.decode(errors="replace"))
            said = safe_message(error_message(response.body, response.reason_phrase), self._token)
            said = f"{said} (HTTP {response.status_code})"
            if response.status_code in _BUSY:
                raise _NotReady(said) from None
            advice = _ADVICE.get(response.status_code, "")
            raise Failure(f"{self._shown} answered: {said}. {advice}".strip()) from None
        except (OSError, WebSocketException) as error:
            # A gateway may hold the handshake while the endpoint wakes.
            if self._reached or "handshake response" in str(error):
                raise _NotReady(f"no connection ({error})") from None
            raise Failure(f"Could not connect to {self._shown}: {error}") from None
        self._reached = True
        return socket
