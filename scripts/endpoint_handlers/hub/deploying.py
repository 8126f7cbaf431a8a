"""`deploy`: create an endpoint or move it to a commit, wait for it, and try it."""

import json
import re
import sys
import time
from typing import Any

import typer
from huggingface_hub import InferenceEndpoint, constants, get_session
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from rich.console import Console

from endpoint_handlers.console import Failure, say, warn
from endpoint_handlers.hub import endpoint_settings
from endpoint_handlers.hub.commits import CONSOLE
from endpoint_handlers.hub.options import DeployOptions
from endpoint_handlers.hub.target import TargetRepo
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.staging import START_SCRIPT

POLL_SECONDS = 5.0

_FAILED = ("failed", "updateFailed")
_MISSED_POLLS = 12
_LONGEST_NAME = 32
_CALLERS = {
    "private": "only its owner, or the members of the organisation that owns it",
    "authenticated": "anyone with a Hugging Face account",
    "public": "anyone, with no token",
}


def _published(folder: Folder, options: DeployOptions) -> Snapshot:
    snapshot = Snapshot.read(hub_client.full_name(options.repo or folder.name), options.revision)
    target = TargetRepo.read(snapshot)
    if "handler.py" not in snapshot.files or target.earlier.model not in (None, folder.name):
        raise Failure(f"{snapshot.repo} does not hold {folder.name}'s handler. Publish it first.")
    target.refuse_outdated_conversion(folder)
    return snapshot


def _find(name: str, namespace: str) -> InferenceEndpoint | None:
    with hub_client.attempt(f"look for the endpoint {namespace}/{name}"):
        try:
            return hub_client.api().get_inference_endpoint(name, namespace=namespace)
        except HfHubHTTPError as error:
            if error.response.status_code == 404:
                return None
            raise


def _confirm(action: str, *, yes: bool) -> None:
    say(f"{action}\nThis costs money: an endpoint is billed for all the time it starts or runs.")
    if yes:
        return
    if not sys.stdin.isatty():
        raise Failure("Nothing was deployed. To accept the cost in a script, add YES=1 (--yes).")
    if not typer.confirm("Go ahead?"):
        raise Failure("Nothing was deployed.")


def _require_start_script(snapshot: Snapshot, settings: dict[str, Any]) -> None:
    serves = settings.get("container_command") == endpoint_settings.SERVER_COMMAND
    if serves and START_SCRIPT not in snapshot.files:
        raise Failure(
            f"{snapshot.repo} has no {START_SCRIPT} at {snapshot.revision}, and the server starts "
            "from it. Publish it again first."
        )


def _drop_unsuited_env(folder: Folder, snapshot: Snapshot, settings: dict[str, Any]) -> None:
    """`gpu_env` may name an engine that serves only some of the folder's models."""
    table = folder.table("deploy")
    if "gpu_env_model_types" in table and "env" in settings:
        found = json.loads(snapshot.content("config.json") or "{}").get("model_type")
        if found not in table["gpu_env_model_types"]:
            ours = table.get("gpu_env", {}).items()
            settings["env"] = dict(pair for pair in settings["env"].items() if pair not in ours)


def _create(
    folder: Folder, snapshot: Snapshot, name: str, namespace: str, options: DeployOptions
) -> InferenceEndpoint:
    settings = endpoint_settings.for_creation(folder, options)
    _drop_unsuited_env(folder, snapshot, settings)
    _require_start_script(snapshot, settings)
    _confirm(
        f"This creates the endpoint {namespace}/{name} from {snapshot.repo} at {snapshot.revision},"
        f" on {settings['instance_type']} {settings['instance_size']} in {settings['region']}, "
        f"with {endpoint_settings.describe_container(settings)}. "
        f"{endpoint_settings.describe_scaling(settings)} "
        f"It is {settings['type']}: it can be called by {_CALLERS[settings['type']]}.",
        yes=options.yes,
    )
    with hub_client.attempt(f"create the endpoint {namespace}/{name}"):
        return hub_client.api().create_inference_endpoint(
            name,
            namespace=namespace,
            repository=snapshot.repo,
            revision=snapshot.revision,
            framework="pytorch",
            task="custom",
            **settings,
        )


def _page(namespace: str, name: str) -> str:
    return f"{CONSOLE}/{namespace}/endpoints/{name}"


def _set_access(endpoint: InferenceEndpoint, access: str) -> None:
    """huggingface_hub's update has no argument for it, so the request is our own."""
    url = f"{constants.INFERENCE_ENDPOINTS_ENDPOINT}/endpoint/{endpoint.namespace}/{endpoint.name}"
    with hub_client.attempt(f"make the endpoint {access}"):
        response = get_session().put(url, json={"type": access}, headers=build_hf_headers())
        hf_raise_for_status(response)
    if (now := response.json().get("type")) != access:
        raise Failure(
            f"The platform left the endpoint {now}. Change that in its settings, at "
            f"{_page(endpoint.namespace, endpoint.name)}"
        )


def _describe_changes(changes: dict[str, Any]) -> str:
    shown = {key: value for key, value in changes.items() if value != []}
    if "custom_image" in shown:
        shown["custom_image"] = endpoint_settings.describe_container(changes)
    # The values of variables may be secret.
    return ", ".join(key if key == "env" else f"{key} {value}" for key, value in shown.items())


def _update(
    folder: Folder, snapshot: Snapshot, endpoint: InferenceEndpoint, options: DeployOptions
) -> InferenceEndpoint:
    title = f"the endpoint {endpoint.namespace}/{endpoint.name}"
    if endpoint.repository.lower() != snapshot.repo.lower():
        raise Failure(f"{endpoint.repository} runs in {title}. Choose another name with --name.")
    changes = endpoint_settings.for_update(folder, options, endpoint.raw)
    _drop_unsuited_env(folder, snapshot, changes)
    _require_start_script(snapshot, changes)
    if endpoint.revision != snapshot.revision or endpoint.status in _FAILED:
        changes["revision"] = snapshot.revision
    if endpoint.type != "private" and not options.access:
        warn(
            f"{endpoint.namespace}/{endpoint.name} is {endpoint.type}, so "
            f"{_CALLERS.get(endpoint.type, 'others')} can call it, and wake it, at your cost. "
            "To close it, add --access private, or choose Private in its settings, at "
            f"{_page(endpoint.namespace, endpoint.name)}"
        )
    access = options.access if options.access != endpoint.type else None
    shown = _describe_changes(changes | ({"access": access} if access else {}))
    action = f"updates {title}: {shown}" if shown else f"tries {title}, as it is"
    asleep = " It is not running, and will be started." * (endpoint.status != "running")
    _confirm(f"This {action}.{asleep}", yes=options.yes)
    if access:
        _set_access(endpoint, access)
    with hub_client.attempt(f"update {title}"):
        if changes:
            api = hub_client.api()
            endpoint = api.update_inference_endpoint(
                endpoint.name, namespace=endpoint.namespace, **changes
            )
        return endpoint.resume() if endpoint.status == "paused" else endpoint


def _is_ready(endpoint: InferenceEndpoint) -> bool:
    """Its request for the health route also wakes an endpoint that has scaled to zero."""
    with hub_client.attempt("follow the endpoint"):
        if endpoint.fetch().status not in ("running", "scaledToZero") or not endpoint.url:
            return False
        health = f"{endpoint.url.rstrip('/')}/{endpoint.health_route.lstrip('/')}"
        reply = get_session().get(health, headers=build_hf_headers(), timeout=30)
        return reply.status_code == 200 and endpoint.status == "running"


def _wait(endpoint: InferenceEndpoint, timeout: int) -> None:
    started, missed, shown = time.monotonic(), 0, None
    with Console(stderr=True).status("Waiting") as spinner:
        while True:
            time.sleep(POLL_SECONDS)  # first, as the old commit may still show as running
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
            if endpoint.status in _FAILED:
                status = endpoint.raw["status"]
                reason = status.get("errorMessage") or status.get("message") or "see its logs"
                raise Failure(f"The endpoint failed to start: {reason}")
            if waited >= timeout:
                raise Failure(f"The endpoint is still {shown} after {waited} s. Run again to wait.")


def _try(folder: Folder, endpoint: InferenceEndpoint) -> None:
    with hub_client.attempt("send the sample request"):
        request, headers = folder.sample_request(), build_hf_headers()
        response = get_session().post(str(endpoint.url), json=request, headers=headers)
        reply = response.json() if response.status_code == 200 else None
    first = reply[0] if isinstance(reply, list) and reply else reply
    if not first or (isinstance(first, dict) and "error" in first):
        raise Failure(
            f"The endpoint runs, but failed its sample request "
            f"(HTTP {response.status_code}): {response.text[:500]}"
        )
    say(f"The sample request gave {json.dumps(reply, ensure_ascii=False)}")


def deploy(folder: Folder, options: DeployOptions) -> None:
    hub_client.require_token()
    snapshot = _published(folder, options)
    plain = re.sub("[^a-z0-9]+", "-", snapshot.repo.partition("/")[2].lower())
    name = options.name or plain[:_LONGEST_NAME].strip("-")
    namespace = options.namespace or hub_client.user_name()
    if existing := _find(name, namespace):
        endpoint = _update(folder, snapshot, existing, options)
    else:
        endpoint = _create(folder, snapshot, name, namespace, options)
    aftermath = (
        f"It may still be billed. Its logs are at {_page(namespace, name)}\n"
        f"To stop it: hf endpoints pause {name} --namespace {namespace}"
    )
    try:
        _wait(endpoint, options.timeout)
        _try(folder, endpoint)
    except (Failure, KeyboardInterrupt) as failure:
        raise Failure(f"{str(failure) or 'Interrupted.'}\n{aftermath}") from failure
    say(f"{namespace}/{name} is running {endpoint.revision} at {endpoint.url}")
