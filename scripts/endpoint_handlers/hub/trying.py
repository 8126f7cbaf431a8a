"""Wait for an endpoint to start, send it the sample, and ask what it serves."""

import json
import time

from huggingface_hub import InferenceEndpoint, get_session, get_token
from huggingface_hub.utils import build_hf_headers
from rich.console import Console

from endpoint_handlers.client.remote import Endpoint, Served, parse_url
from endpoint_handlers.console import Failure, printable, redacted, say
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.folders import Folder

FAILED = ("failed", "updateFailed")

_MISSED_POLLS = 12


def _is_ready(endpoint: InferenceEndpoint) -> bool:
    """Its request for the health route also wakes an endpoint that has scaled to zero."""
    with hub_client.attempt("follow the endpoint"):
        if endpoint.fetch().status not in ("running", "scaledToZero") or not endpoint.url:
            return False
        health = f"{endpoint.url.rstrip('/')}/{endpoint.health_route.lstrip('/')}"
        reply = get_session().get(health, headers=build_hf_headers(), timeout=30)
        return reply.status_code == 200 and endpoint.status == "running"


def wait(endpoint: InferenceEndpoint, timeout: int, poll_seconds: float) -> None:
    started, missed, shown = time.monotonic(), 0, None
    with Console(stderr=True).status("Waiting") as spinner:
        while True:
            time.sleep(poll_seconds)  # first, as the old commit may still show as running
            try:
                ready, missed = _is_ready(endpoint), 0
            except Failure:
                ready, missed = False, missed + 1
                if missed == _MISSED_POLLS:
                    raise
            waited = round(time.monotonic() - started)
            spinner.update(f"Waiting, {waited} s")
            if endpoint.status != shown:
                say(f"  {waited:>4} s  {(shown := endpoint.status)}")
            if ready:
                return
            if endpoint.status in FAILED:
                status = endpoint.raw["status"]
                reason = status.get("errorMessage") or status.get("message") or "see its logs"
                raise Failure(f"The endpoint failed to start: {reason}")
            if waited >= timeout:
                raise Failure(f"The endpoint is still {shown} after {waited} s. Run again to wait.")


def try_sample(folder: Folder, endpoint: InferenceEndpoint, key: str) -> None:
    """`key` is the endpoint's API_KEY, if it has one."""
    with hub_client.attempt("send the sample request"):
        request, headers = folder.sample_request(), build_hf_headers()
        headers |= {"X-API-Key": key} if key else {}
        response = get_session().post(str(endpoint.url), json=request, headers=headers)
        reply = response.json() if response.status_code == 200 else None
    first = reply[0] if isinstance(reply, list) and reply else reply
    if not first or (isinstance(first, dict) and "error" in first):
        raise Failure(
            f"The endpoint runs, but failed its sample request "
            f"(HTTP {response.status_code}): {redacted(response.text)[:500]}"
        )
    say(f"The sample request gave {json.dumps(reply, ensure_ascii=False)}")


def ask_what_it_serves(endpoint: InferenceEndpoint, key: str | None) -> Served | None:
    """Only the project's server says. A public one may want its `key` in place of the token."""
    served = Endpoint(parse_url(str(endpoint.url)), key or get_token(), 1).served()
    if served and served.fingerprint:
        say(printable(f"It serves {served.root}, with the fingerprint {served.fingerprint}."))
    return served
