"""`deploy`: plan an endpoint or a change to one, check the plan, ask, and carry it out."""

import re
import sys
from typing import Any

import typer
from huggingface_hub import InferenceEndpoint, constants, get_session
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from endpoint_handlers.console import Failure, say, warn
from endpoint_handlers.hub import deploy_plan, hardware, trying
from endpoint_handlers.hub.commits import CONSOLE
from endpoint_handlers.hub.deploy_plan import CALLERS, DeployPlan
from endpoint_handlers.hub.fitting import check_fit
from endpoint_handlers.hub.options import DeployOptions
from endpoint_handlers.hub.spelling import check_variables
from endpoint_handlers.hub.target import TargetRepo
from endpoint_handlers.hub.variables import API_KEY, Variables
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.hub_client import Snapshot

POLL_SECONDS = 5.0

_LONGEST_NAME = 32


def _published(folder: Folder, options: DeployOptions) -> TargetRepo:
    snapshot = Snapshot.read(hub_client.full_name(options.repo or folder.repo), options.revision)
    target = TargetRepo.read(snapshot)
    if "handler.py" not in snapshot.files or target.earlier.model not in (None, folder.name):
        raise Failure(f"{snapshot.repo} does not hold {folder.name}'s handler. Publish it first.")
    target.refuse_outdated_conversion(folder)
    return target


def _find(name: str, namespace: str) -> InferenceEndpoint | None:
    with hub_client.attempt(f"look for the endpoint {namespace}/{name}"):
        try:
            return hub_client.api().get_inference_endpoint(name, namespace=namespace)
        except HfHubHTTPError as error:
            if error.response.status_code == 404:
                return None
            raise


def _page(namespace: str, name: str) -> str:
    return f"{CONSOLE}/{namespace}/endpoints/{name}"


def _confirm(*, yes: bool) -> None:
    say("This costs money: an endpoint is billed for all the time it starts or runs.")
    if yes:
        return
    if not sys.stdin.isatty():
        raise Failure("Nothing was deployed. To accept the cost in a script, add YES=1 (--yes).")
    if not typer.confirm("Go ahead?"):
        raise Failure("Nothing was deployed.")


def _create(plan: DeployPlan, repo: str) -> InferenceEndpoint:
    with hub_client.attempt(f"create {plan.title}"):
        return hub_client.api().create_inference_endpoint(
            plan.name,
            namespace=plan.namespace,
            repository=repo,
            framework="pytorch",
            task="custom",
            **plan.changes,
        )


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


def _update(plan: DeployPlan, endpoint: InferenceEndpoint) -> InferenceEndpoint:
    changes = dict(plan.changes)
    if access := changes.pop("type", None):
        _set_access(endpoint, access)
    with hub_client.attempt(f"update {plan.title}"):
        if changes:
            api = hub_client.api()
            endpoint = api.update_inference_endpoint(plan.name, namespace=plan.namespace, **changes)
        if kept := {*(endpoint.raw["model"].get("secrets") or ())} - {*plan.after["secrets"]}:
            raise Failure(
                f"The platform updated the endpoint, but kept the secret {', '.join(sorted(kept))}."
                f" Remove it in its settings, at {_page(plan.namespace, plan.name)}"
            )
        return endpoint.resume() if endpoint.status == "paused" else endpoint


def _try(folder: Folder, plan: DeployPlan, endpoint: InferenceEndpoint) -> dict[str, Any]:
    variables = {} if plan.in_default_container else plan.after["env"] | plan.after["secrets"]
    if (key := variables.get(API_KEY, "")) is None:  # a secret that an earlier deploy set
        say(f"The sample was not sent, since that needs the key: --secret {API_KEY}.")
        return {}
    trying.try_sample(folder, endpoint, key.strip())
    served = trying.ask_what_it_serves(endpoint, key if plan.after["type"] == "public" else None)
    return {"root": served.root, "fingerprint": served.fingerprint} if served else {}


def _plan(
    folder: Folder, snapshot: Snapshot, options: DeployOptions, variables: Variables
) -> DeployPlan:
    plain = re.sub("[^a-z0-9]+", "-", snapshot.repo.partition("/")[2].lower())
    name = options.name or plain[:_LONGEST_NAME].strip("-")
    namespace = options.namespace or hub_client.user_name()
    existing = _find(name, namespace)
    changes = deploy_plan.plan_changes(folder, snapshot, existing, options, variables)
    if existing and existing.type != "private" and not options.access:
        warn(
            f"{namespace}/{name} is {existing.type}, so "
            f"{CALLERS.get(existing.type, 'others')} can call it, and wake it, at your cost. "
            "To close it, add --access private, or choose Private in its settings, at "
            f"{_page(namespace, name)}"
        )
    return DeployPlan(namespace, name, existing, changes)


def deploy(folder: Folder, options: DeployOptions) -> dict[str, Any]:
    variables = Variables.read(options)
    hub_client.require_token()
    target = _published(folder, options)
    snapshot = target.head
    plan = _plan(folder, snapshot, options, variables)
    after = plan.after
    deploy_plan.check_container(folder, plan, variables)
    check_variables(
        folder,
        snapshot,
        variables,
        default_container=plan.in_default_container,
        force=options.force,
    )
    instance = hardware.choose(plan.namespace, after, is_new=plan.moves_hardware)
    if instance:
        server = not plan.in_default_container
        check_fit(folder, target, instance, after, server=server, force=options.force)
    differences = plan.differences(shown=variables.env)
    say(plan.describe(snapshot.repo, differences))
    if instance:
        say(hardware.describe_price(instance, after["min_replica"], after["max_replica"]))
    report = {
        "repo": snapshot.repo,
        "commit": snapshot.revision,
        "endpoint": f"{plan.namespace}/{plan.name}",
        "changes": differences,
        "price_per_hour": instance and instance.price_per_hour,
        "deployed": not options.dry_run,
        **dict.fromkeys(("url", "root", "fingerprint")),
    }
    if options.dry_run:
        say("This was a dry run: nothing was deployed.")
        return report
    _confirm(yes=options.yes)
    endpoint = _update(plan, plan.existing) if plan.existing else _create(plan, snapshot.repo)
    try:
        trying.wait(endpoint, options.timeout, POLL_SECONDS)
        report |= _try(folder, plan, endpoint)
    except (Failure, KeyboardInterrupt) as failure:
        raise Failure(
            f"{str(failure) or 'Interrupted.'}\n"
            f"It may still be billed. Its logs are at {_page(plan.namespace, plan.name)}\n"
            f"To stop it: hf endpoints pause {plan.name} --namespace {plan.namespace}"
        ) from failure
    say(f"{report['endpoint']} is running {endpoint.revision} at {endpoint.url}")
    return report | {"url": endpoint.url}
