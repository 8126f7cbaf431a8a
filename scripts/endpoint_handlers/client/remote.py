"""A model behind a URL: the project's server, or the default container."""

import base64
import contextlib
import functools
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import httpx2 as httpx
from tenacity import RetryCallState, Retrying, retry_if_result, wait_random_exponential

from endpoint_handlers.client.models import TIMED_OUT, Answer, error_in
from endpoint_handlers.client.parameters import form_fields
from endpoint_handlers.console import Failure, note, redacted, warn
from endpoint_handlers.pauses import stop_if_paused
from endpoint_handlers.project.folders import Folder

if TYPE_CHECKING:
    from endpoint_handlers.client.speech.sender import KeptPieces, RecordingSender

_ONE_REQUEST_FAILED = (400, 413, 415, 422, 500)
_NO_SUCH_ROUTE = (404, 405)
_TRANSCRIPTIONS = "/api/v1/audio/transcriptions"
_ANY_AUDIO = "audio/x-audio"  # the default container refuses application/octet-stream
_CHOICES = ("language", "task", "channels", "response_format", "return_timestamps")
_ATTEMPTS = 4
_LONGEST_PAUSE_SECONDS = 30
_TIMEOUT = httpx.Timeout(30, read=3600, write=600, pool=None)
_LONGEST_MESSAGE = 500
_BACK_OFF = wait_random_exponential(multiplier=0.5, max=_LONGEST_PAUSE_SECONDS)


class Served(NamedTuple):
    folder: str
    root: str | None  # the weights' Hub id or name
    fingerprint: str | None


def parse_url(text: str, option: str = "--url") -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    raise Failure(f"{option} must be an address that starts with https:// or http://.")


def _is_hosted(url: httpx.URL) -> bool:
    return url.scheme == "https" and url.host.endswith(".endpoints.huggingface.cloud")


def may_share_token(first: httpx.URL, second: httpx.URL) -> bool:
    """Whether a token that was given for one address is meant for the other too."""
    same_server = (first.scheme, first.netloc) == (second.scheme, second.netloc)
    return same_server or (_is_hosted(first) and _is_hosted(second))


def choose_token(url: httpx.URL, given: str | None) -> str | None:
    """The Hub login goes only to Inference Endpoints. Anyone may listen on a port here."""
    if not given and _is_hosted(url):
        from huggingface_hub import get_token

        given = get_token()
    token = (given or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise Failure("The token holds characters that no token has. Copy it again.")
    return token or None


def shown_url(url: httpx.URL) -> str:
    """Without the parts that may hold a secret."""
    return str(url.copy_with(userinfo=b"", query=None))


def error_message(body: bytes | bytearray, default: str) -> str:
    """A JSON body's `error` is a text or, in OpenAI's format, an object with a `message`."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    return default


def safe_message(said: str, token: str | None) -> str:
    """A server's words go into the output, and may echo the token."""
    return redacted(said.replace(token, "<token>") if token else said)[:_LONGEST_MESSAGE]


def _fits_a_query(parameters: dict[str, Any]) -> bool:
    """Only whole numbers and flags keep their type there, and gateways log it, so no free text."""
    return all(
        value >= 0 if isinstance(value, int) else isinstance(value, str) and name in _CHOICES
        for name, value in parameters.items()
    )


def _last(state: RetryCallState) -> Answer:
    assert state.outcome
    return state.outcome.result()


def _pause(state: RetryCallState) -> float:
    return float(_last(state).retry_after + _BACK_OFF(state))


class Endpoint:
    """Requests in the form that an address takes, and its answers. Threads may share one."""

    def __init__(
        self, url: httpx.URL, token: str | None, connections: int, setting: str = "ENDPOINT_TOKEN"
    ) -> None:
        """`setting` is the variable that would give this address its token."""
        self._url, self._token, self._setting = url, choose_token(url, token), setting
        self.shown = shown_url(url)
        headers = {"Accept": "application/json"}  # the default container takes exact values only
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=connections)
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT, limits=limits)
        self._reached = self._awake = False
        self.takes_bytes = False  # every container takes JSON, and most take audio as it is

    def request(self, inputs: Any, parameters: dict[str, Any]) -> httpx.Request:
        """A request that can be sent any number of times."""
        if isinstance(inputs, bytes) and self._url.path.endswith("/audio/transcriptions"):
            # This route has no `return_timestamps`. Its verbose format holds the times.
            fields = form_fields(parameters)
            if fields.pop("return_timestamps", None):
                fields.setdefault("response_format", "verbose_json")
            form = self._client.build_request(
                "POST", self._url, data=fields, files={"file": inputs}
            )
            form.read()
            return form
        if isinstance(inputs, bytes) and self.takes_bytes and _fits_a_query(parameters):
            url, headers = self._url.copy_merge_params(parameters), {"Content-Type": _ANY_AUDIO}
            return self._client.build_request("POST", url, content=inputs, headers=headers)
        if isinstance(inputs, bytes):
            inputs = base64.b64encode(inputs).decode()
        body = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
        headers = {"Content-Type": "application/json"}
        return self._client.build_request("POST", self._url, content=body, headers=headers)

    def send(self, request: httpx.Request) -> Answer:
        start = time.perf_counter()
        try:
            response = self._client.send(request)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            if not self._reached:
                raise Failure(f"Could not connect to {self.shown}: {error}") from None
            seconds = time.perf_counter() - start
            return Answer(seconds, error=f"no connection ({error})", connected=False)
        except httpx.RequestError as error:
            cause = f"The connection failed: {type(error).__name__}"
            return Answer(time.perf_counter() - start, error=cause)
        self._reached = True
        return self._read(response, time.perf_counter() - start)

    def _read(self, response: httpx.Response, seconds: float) -> Answer:
        status, kind = response.status_code, response.headers.get("Content-Type", "json").lower()
        if response.is_success:
            try:
                reply = response.json() if "json" in kind else response.text
            except ValueError as error:
                return Answer(seconds, status, error=safe_message(str(error), self._token))
            said = error_in(reply)
            return Answer(seconds, status, reply, said and safe_message(said, self._token))
        said = (response.text.strip() if "text/plain" in kind else "") or response.reason_phrase
        said = error_message(response.content, said)
        after = response.headers.get("Retry-After", "")
        pause = int(after) if after.isdecimal() else 0
        return Answer(seconds, status, error=safe_message(said, self._token), retry_after=pause)

    def persist(
        self,
        request: httpx.Request,
        wait: float,
        *,
        announce: bool = False,
        attempts: int = _ATTEMPTS,
    ) -> Answer:
        """Retry a busy endpoint for up to `wait` seconds, and a lost request a few times."""
        cut_offs = 0

        def give_up(state: RetryCallState) -> bool:
            nonlocal cut_offs
            if _last(state).is_cut_off:
                cut_offs += 1
                return cut_offs >= attempts
            if announce and state.attempt_number == 1:
                note(f"Waiting up to {wait} s for the endpoint: {_last(state).message}")
            return state.idle_for + state.upcoming_sleep > wait

        retry = retry_if_result(lambda answer: answer.is_busy or answer.is_cut_off)
        retrying = Retrying(retry=retry, wait=_pause, stop=give_up, retry_error_callback=_last)
        return retrying(self.send, request)

    def wake(self, sample: Any, parameters: dict[str, Any], wait: int) -> Answer:
        """The first request, which also tries the token and the address."""
        answer = self.persist(self.request(sample, parameters), wait, announce=True)
        if answer.status in _NO_SUCH_ROUTE and isinstance(sample, bytes):
            # An endpoint built on hfendpoints has this route alone.
            self._url = self._url.copy_with(path=self._url.path.rstrip("/") + _TRANSCRIPTIONS)
            answer = self.persist(self.request(sample, parameters), wait)
        self.stop_if_unusable(answer)
        self._awake = True
        return answer

    def served(self) -> Served | None:
        """What the project's server runs. Other servers do not say."""
        root = self._url.path.removesuffix("/audio/transcriptions").rstrip("/")
        address = self._url.copy_with(path=f"{root.removesuffix('/v1')}/v1/models")
        with contextlib.suppress(LookupError, TypeError):
            card = self.send(self._client.build_request("GET", address)).reply["data"][0]
            if card["owned_by"] == "endpoint-handlers":
                return Served(str(card["id"]), card.get("root"), card.get("fingerprint"))
        return None

    def stop_if_unusable(self, answer: Answer) -> None:
        """Raise if the answer is one that every request would get."""
        if answer.status and answer.status >= 400:
            stop_if_paused(self.shown, str(answer.error))
        if answer.is_busy:
            raise Failure(f"{self.shown} was not ready within --wait: {answer.message}")
        status = answer.status
        if status is None or status < 300 or status in (*_ONE_REQUEST_FAILED, *TIMED_OUT):
            return
        if status == 403 and self._url.path.endswith(_TRANSCRIPTIONS) and self._awake:
            return  # hfendpoints' status for a bad request
        if status in (401, 403):
            cause = "refused the token" if self._token else "needs a token"
            raise Failure(f"{self.shown} {cause}: {answer.message}. Set {self._setting}.")
        raise Failure(f"{self.shown} answered: {answer.message}. Check --url.")


class RemoteModel:
    """`kept` holds the finished pieces of long recordings, for a run that is resumed."""

    def __init__(
        self,
        folder: Folder,
        url: str,
        token: str | None,
        *,
        concurrency: int,
        wait: int,
        kept: "KeptPieces | None" = None,
    ) -> None:
        self._folder, self.concurrency, self._wait, self._kept = folder, concurrency, wait, kept
        self._endpoint = Endpoint(parse_url(url), token, concurrency)
        self._sample: Any = None
        self._fingerprint: str | None = None
        self._recordings: RecordingSender | None = None

    def describe(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """Only the project's server has a fingerprint. The reply to the sample stands in for it."""
        from shared.entry import matches

        self.start()
        before = (earlier or {}).get("weights")
        weights = before if matches(self._sample, before) else self._sample
        facts = {"address": self._endpoint.shown, "weights": weights}
        was_recorded = earlier is None or "fingerprint" in earlier
        return facts | ({"fingerprint": self._fingerprint} if was_recorded else {})

    def start(self) -> None:
        """The sample wakes the endpoint and tries the token, before any work is sent."""
        from shared.entry import matches

        if self._sample is not None:
            return
        endpoint, name, smoke = self._endpoint, self._folder.name, self._folder.table("smoke")
        sample = self._folder.sample_request(as_json=False)
        answer = endpoint.wake(sample["inputs"], sample["parameters"], self._wait)
        if answer.error is not None:
            raise Failure(f"{endpoint.shown} refused {name}'s sample: {answer.message}")
        self._sample, served = answer.reply, endpoint.served()
        self._fingerprint = served.fingerprint if served else None
        if not matches(self._sample, smoke["expect"], shape_only=True):
            warn(f"{endpoint.shown} does not reply as {name} does. Is it another model?")
        if self._folder.takes_audio:
            self._recordings = self._sender(sample["inputs"])

    def _sender(self, sample: bytes) -> "RecordingSender":
        from endpoint_handlers.client.speech.sender import Link, RecordingSender

        def drain() -> None:
            """The default container finishes what a gateway gave up on, before anything newer."""
            deadline = time.monotonic() + self._wait
            while self._send(sample, {}).is_cut_off and time.monotonic() < deadline:
                pass

        endpoint, is_ours = self._endpoint, self._fingerprint is not None
        endpoint.takes_bytes = True
        if not is_ours:
            tried = endpoint.persist(endpoint.request(sample, {}), self._wait)
            endpoint.takes_bytes = tried.error is None
        send = functools.partial(self._send, attempts=1)
        link = Link(send, drain, self.describe(None), is_ours, self.concurrency)
        return RecordingSender(link, self._kept)

    def _send(self, inputs: Any, parameters: dict[str, Any], attempts: int = _ATTEMPTS) -> Answer:
        request = self._endpoint.request(inputs, parameters)
        answer = self._endpoint.persist(request, self._wait, attempts=attempts)
        self._endpoint.stop_if_unusable(answer)
        return answer

    def ask(self, inputs: Any, parameters: dict[str, Any]) -> Answer:
        if self._recordings and isinstance(inputs, bytes | Path):
            return self._recordings.ask(inputs, parameters)
        return self._send(inputs, parameters)
