"""What a deploy would change, and how the endpoint would then stand."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from huggingface_hub import InferenceEndpoint

from endpoint_handlers.console import Failure, indented, printable, warn
from endpoint_handlers.hub import endpoint_settings
from endpoint_handlers.hub.endpoint_settings import describe_container, runs_server
from endpoint_handlers.hub.options import DeployOptions
from endpoint_handlers.hub.trying import FAILED
from endpoint_handlers.hub.variables import API_KEY, Variables
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.server_container import START_SCRIPT

CALLERS = {
    "private": "only its owner, or the members of the organisation that owns it",
    "authenticated": "anyone with a Hugging Face account",
    "public": "anyone, with no token",
}
# The options' words for huggingface_hub's.
_WORDS = {
    "type": "access",
    "custom_image": "image",
    "min_replica": "min replicas",
    "max_replica": "max replicas",
    "scale_to_zero_timeout": "idle minutes",
    "scaling_metric": "scale on",
    "scaling_threshold": "scale threshold",
}


def _shown(key: str, value: Any) -> str:
    if key == "custom_image":
        return describe_container(value)
    return "none" if value in (None, []) else " ".join(value) if type(value) is list else str(value)


@dataclass(frozen=True, repr=False)  # it holds secrets
class DeployPlan:
    namespace: str
    name: str
    existing: InferenceEndpoint | None
    changes: dict[str, Any]  # as `endpoint_settings` gives them

    @property
    def title(self) -> str:
        return f"the endpoint {self.namespace}/{self.name}"

    @property
    def before(self) -> dict[str, Any]:
        if self.existing is None:
            return {"env": {}, "secrets": {}}
        return endpoint_settings.of_endpoint(self.existing.raw)

    @property
    def after(self) -> dict[str, Any]:
        return self.before | self.changes

    @property
    def moves_hardware(self) -> bool:
        keys = ("region", "instance_type", "instance_size")
        return any(self.before.get(key) != self.after.get(key) for key in keys)

    @property
    def in_default_container(self) -> bool:
        return "url" not in self.after["custom_image"]

    def differences(self, shown: Collection[str]) -> list[str]:
        """Of the variables, only those in `shown` have their values given: others may be secret."""
        before, after, lines = self.before, self.after, []
        for key, value in self.changes.items():
            if key not in ("env", "secrets") and value != before.get(key):
                old = f"{_shown(key, before.get(key))} -> " if self.existing else ""
                lines.append(f"{_WORDS.get(key, key.replace('_', ' '))}: {old}{_shown(key, value)}")
        for name, value in after["env"].items():
            if value != before["env"].get(name):
                lines.append(f"set {name}={value}" if name in shown else f"set {name}")
        lines += [f"set the secret {name}" for name in self.changes.get("secrets", ())]
        for table, kind in (("env", ""), ("secrets", "the secret ")):
            lines += [f"unset {kind}{name}" for name in before[table] if name not in after[table]]
        return lines

    def describe(self, repo: str, differences: list[str]) -> str:
        listed, after = indented(map(printable, differences)), self.after
        if self.existing is None:
            return (
                f"This creates {self.title} from {repo}:\n{listed}\n"
                f"{endpoint_settings.describe_scaling(after)}\n"
                f"It is {after['type']}: it can be called by {CALLERS[after['type']]}."
            )
        action = f"updates {self.title}:\n{listed}" if listed else f"tries {self.title}, as it is."
        asleep = "\nIt is not running, and will be started." * (self.existing.status != "running")
        return f"This {action}{asleep}"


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


def plan_changes(
    folder: Folder,
    snapshot: Snapshot,
    existing: InferenceEndpoint | None,
    options: DeployOptions,
    variables: Variables,
) -> dict[str, Any]:
    if existing is None:
        changes = endpoint_settings.for_creation(folder, options)
    elif existing.repository.lower() == snapshot.repo.lower():
        changes = endpoint_settings.for_update(folder, options, existing.raw)
    else:
        raise Failure(
            f"{existing.repository} runs in the endpoint {existing.namespace}/{existing.name}. "
            "Choose another name with --name."
        )
    _drop_unsuited_env(folder, snapshot, changes)
    _require_start_script(snapshot, changes)
    if not existing or existing.revision != snapshot.revision or existing.status in FAILED:
        changes["revision"] = snapshot.revision
    return variables.applied(changes, existing.raw["model"] if existing else {})


def check_container(folder: Folder, plan: DeployPlan, variables: Variables) -> None:
    after = plan.after
    image, server = after["custom_image"], runs_server(after)
    ours, how = folder.table("deploy").get("image"), "--reset"
    if server:
        ours, how = endpoint_settings.server_image(after["accelerator"]), "--server"
    if ours and image.get("url") != ours:
        warn(
            f"This leaves the endpoint on its image, {describe_container(image)}, and a new one "
            f"would get {ours}. To move it, add {how}."
        )
    if server and variables.env.get("PORT", str(image.get("port"))) != str(image.get("port")):
        raise Failure(f"The platform looks for the server on port {image['port']}. Leave out PORT.")
    touches_key = API_KEY in variables.secrets or {"type", "custom_image"} & plan.changes.keys()
    if not (touches_key and API_KEY in after["env"] | after["secrets"]):
        return
    if after["type"] == "public" and plan.in_default_container:
        raise Failure(
            f"The default container ignores {API_KEY}, so anyone could call this endpoint. "
            f"Add --server, or --unset {API_KEY}."
        )
    if after["type"] != "public" and server:
        warn(f"Callers then need a Hub token in Authorization, and {API_KEY} in X-API-Key.")
