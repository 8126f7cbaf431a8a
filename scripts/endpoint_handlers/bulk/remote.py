"""A model behind a URL: the project's server, or the default container."""

import base64
import contextlib
import json
from typing import Any

import httpx2 as httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

from endpoint_handlers.bulk.models import Refused, checked
from endpoint_handlers.bulk.notes import note
from endpoint_handlers.bulk.options import BulkOptions
from endpoint_handlers.console import Failure, redacted, warn
from endpoint_handlers.project.folders import Folder

_BUSY = (429, 502, 503)
_TIMED_OUT = (408, 504)
_ONE_REQUEST_FAILED = (400, 413, 415, 422, 500)
_CUT_OFF_ATTEMPTS = 4
_LONGEST_PAUSE_SECONDS = 30
_TIMEOUT = httpx.Timeout(30, read=3600, write=600, pool=None)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LONGEST_MESSAGE = 500
_BACK_OFF = wait_random_exponential(multiplier=0.5, max=_LONGEST_PAUSE_SECONDS)


class _Busy(Exception):
    """No request is to blame, so it is worth waiting."""

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds = seconds


class _CutOff(Refused):
    """The network failed, or else this request takes too long."""


def parse_url(text: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    raise Failure("--url must be an address that starts with https:// or http://.")


def choose_token(url: httpx.URL, given: str | None) -> str | None:
    """The Hub login goes only to Inference Endpoints, and to this machine."""
    hosted = url.scheme == "https" and url.host.endswith(".endpoints.huggingface.cloud")
    if not given and (hosted or url.host in _LOOPBACK):
        from huggingface_hub import get_token

        given = get_token()
    token = (given or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise Failure("The token holds characters that no token has. Copy it again.")
    return token or None


def _pause(state: RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    return float(getattr(error, "seconds", 0) + _BACK_OFF(state))


class RemoteModel:
    def __init__(self, folder: Folder, options: BulkOptions) -> None:
        self._folder, self._url = folder, parse_url(str(options.url))
        self._shown = str(self._url.copy_with(userinfo=b"", query=None))
        self._token = choose_token(self._url, options.token)
        self.concurrency, self._wait = options.concurrency, options.wait
        # The default container takes these exact values, and JSON is the one type that all take.
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=self.concurrency)
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT, limits=limits)
        self._reached = False
        self._sample: Any = None

    def describe(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """An endpoint does not say what its weights are, so its reply to the sample stands in."""
        from shared.entry import matches

        self.start()
        before = (earlier or {}).get("weights")
        weights = before if matches(self._sample, before) else self._sample
        return {"address": self._shown, "weights": weights}

    def start(self) -> None:
        """The sample wakes the endpoint and tries the token, before any work is sent."""
        from shared.entry import matches

        if self._sample is not None:
            return
        try:
            self._sample = self.ask(**self._folder.sample_request())
        except Refused as refusal:
            name = self._folder.name
            raise Failure(f"{self._shown} refused {name}'s sample: {refusal}") from None
        if not matches(self._sample, self._folder.table("smoke")["expect"], shape_only=True):
            warn(f"{self._shown} does not reply as {self._folder.name} does. Is it another model?")

    def ask(self, inputs: Any, parameters: dict[str, Any]) -> Any:
        if isinstance(inputs, bytes):
            inputs = base64.b64encode(inputs).decode()
        body = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
        cut_offs = 0

        def give_up(state: RetryCallState) -> bool:
            nonlocal cut_offs
            error = state.outcome and state.outcome.exception()
            if isinstance(error, _CutOff):
                cut_offs += 1
                return cut_offs >= _CUT_OFF_ATTEMPTS
            if state.attempt_number == 1 and self._sample is None:
                note(f"Waiting up to {self._wait} s for the endpoint: {error}")
            return state.idle_for + state.upcoming_sleep > self._wait

        retry = retry_if_exception_type((_Busy, _CutOff))
        try:
            return Retrying(retry=retry, wait=_pause, stop=give_up, reraise=True)(self._post, body)
        except _Busy as busy:
            raise Failure(f"{self._shown} was not ready within --wait: {busy}") from None

    def _post(self, body: bytes) -> Any:
        try:
            response = self._client.post(self._url, content=body)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            if not self._reached:
                raise Failure(f"Could not connect to {self._shown}: {error}") from None
            raise _Busy(f"no connection ({error})") from None
        except httpx.RequestError as error:
            raise _CutOff(f"The connection failed: {type(error).__name__}") from None
        self._reached = True
        if not response.is_success:
            raise self._error(response)
        try:
            reply = response.json() if "json" in _content_type(response) else response.text
            return checked(reply)
        except (Refused, ValueError) as error:
            raise Refused(self._safe(str(error))) from None

    def _error(self, response: httpx.Response) -> Exception:
        status, said = response.status_code, response.reason_phrase
        with contextlib.suppress(ValueError, LookupError, TypeError):
            said = str(response.json()["error"])
        message = f"{self._safe(said)} (HTTP {status})"
        if status in _BUSY:
            after = response.headers.get("Retry-After", "")
            return _Busy(message, int(after) if after.isdecimal() else 0)
        if status in _TIMED_OUT:
            return _CutOff(message)
        if status in _ONE_REQUEST_FAILED:
            return Refused(message)
        if status in (401, 403):
            cause = "refused the token" if self._token else "needs a token"
            return Failure(f"{self._shown} {cause}: {message}. Set ENDPOINT_TOKEN.")
        return Failure(f"{self._shown} answered: {message}. Check --url.")

    def _safe(self, said: str) -> str:
        """A server's words go into the output, and may echo the token."""
        said = said.replace(self._token, "<token>") if self._token else said
        return redacted(said)[:_LONGEST_MESSAGE]


def _content_type(response: httpx.Response) -> str:
    return str(response.headers.get("Content-Type", "application/json")).lower()
