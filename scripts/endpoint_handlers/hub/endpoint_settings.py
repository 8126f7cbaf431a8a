"""What `deploy` asks of the platform: hardware, container and scaling, as plain values.

The keys are the arguments of huggingface_hub's calls that create and update an endpoint.
"""

from typing import Any

from endpoint_handlers.console import Failure
from endpoint_handlers.hub.options import DeployOptions
from endpoint_handlers.project.folders import MANIFEST, Folder
from endpoint_handlers.project.staging import START_SCRIPT

IDLE_MINUTES = 15

# Images that need no building. The start script installs what each lacks.
SERVER_IMAGES = {"gpu": "vllm/vllm-openai:v0.35.0", "cpu": "python:3.14-slim"}
SERVER_COMMAND = ["sh", f"/repository/{START_SCRIPT}"]
SERVER_PORT = 8000

_SERVER_ENV = {"MODEL_ID": "/repository", "PORT": str(SERVER_PORT)}
_DEFAULT_IMAGE: dict[str, Any] = {"huggingface": {}}
_HARDWARE = ("accelerator", "instance_type", "instance_size")


def _recommended_hardware(folder: Folder) -> dict[str, Any]:
    table = folder.table("deploy")
    if not all(key in table for key in _HARDWARE):
        raise Failure(f"{folder.name}/{MANIFEST} needs {', '.join(_HARDWARE)} under [deploy].")
    return {key: table[key] for key in _HARDWARE}


def _chosen_hardware(options: DeployOptions) -> dict[str, Any]:
    asked = {key: getattr(options, key) for key in ("region", "instance_type", "instance_size")}
    if options.instance_type:
        asked["accelerator"] = "gpu" if options.instance_type.startswith("nvidia") else "cpu"
    return {key: value for key, value in asked.items() if value}


def _container(folder: Folder, accelerator: str, *, server: bool) -> dict[str, Any]:
    """The project's server, the folder's own image, or the default container."""
    table = folder.table("deploy")
    env = table.get("env", {}) | (table.get("gpu_env", {}) if accelerator == "gpu" else {})
    if server or table.get("server"):
        url = SERVER_IMAGES["gpu" if accelerator == "gpu" else "cpu"]
        image = {"url": url, "port": SERVER_PORT, "healthRoute": "/health"}
        env |= _SERVER_ENV
        return {"custom_image": image, "container_command": SERVER_COMMAND, "env": env}
    image = _DEFAULT_IMAGE
    if "image" in table:
        health = table.get("health_route", "/health")
        image = {"url": table["image"], "port": table.get("port", 80), "healthRoute": health}
    return {"custom_image": image, "container_command": table.get("command", []), "env": env}


def _replicas(options: DeployOptions, low: int, high: int) -> dict[str, int]:
    """The range that is asked for. An end that is not given moves only to stay in order."""
    asked_low, asked_high = options.min_replicas, options.max_replicas
    if asked_high is None:
        low = low if asked_low is None else asked_low
        return {"min_replica": low, "max_replica": max(low, high)}
    if asked_low is not None and asked_low > asked_high:
        raise Failure(f"--min-replicas ({asked_low}) is above --max-replicas ({asked_high}).")
    low = min(low, asked_high) if asked_low is None else asked_low
    return {"min_replica": low, "max_replica": asked_high}


def _with_idle_time(replicas: dict[str, int]) -> dict[str, int]:
    return replicas | ({} if replicas["min_replica"] else {"scale_to_zero_timeout": IDLE_MINUTES})


def recommended(folder: Folder, options: DeployOptions) -> dict[str, Any]:
    """The folder's hardware, container and scaling, but for what the options change."""
    hardware = _recommended_hardware(folder) | _chosen_hardware(options)
    container = _container(folder, hardware["accelerator"], server=options.server)
    return hardware | container | _with_idle_time(_replicas(options, 0, 1))


def for_creation(folder: Folder, options: DeployOptions) -> dict[str, Any]:
    settings = {"region": "us", "type": options.access or "private"} | recommended(folder, options)
    return {key: value for key, value in settings.items() if value not in ([], {})}


def _runs_server(model: dict[str, Any]) -> bool:
    """On one of our images, of any version. An image of the user's own is theirs to change."""
    url = (model.get("image") or {}).get("custom", {}).get("url", "")
    ours = {image.partition(":")[0] for image in SERVER_IMAGES.values()}
    return model.get("command") == SERVER_COMMAND and url.partition(":")[0] in ours


def _replace_container(
    folder: Folder, model: dict[str, Any], container: dict[str, Any]
) -> dict[str, Any]:
    """Also clear what the old container needed. The user's own variables stay."""
    was_ours = _SERVER_ENV | folder.table("deploy").get("gpu_env", {})
    present = model.get("env") or {}
    kept = {name: value for name, value in present.items() if was_ours.get(name) != value}
    changes: dict[str, Any] = {"env": kept | container["env"]}  # an update replaces the table
    return container | changes | ({"container_args": []} if model.get("args") else {})


def for_update(folder: Folder, options: DeployOptions, present: dict[str, Any]) -> dict[str, Any]:
    """`present` is the endpoint as the platform describes it."""
    model, compute = present["model"], present["compute"]
    if options.reset:
        return _replace_container(folder, model, recommended(folder, options))
    changes = _chosen_hardware(options)
    accelerator = changes.get("accelerator", compute["accelerator"])
    # Our server has one image for a GPU and another for a CPU.
    if options.server or (accelerator != compute["accelerator"] and _runs_server(model)):
        changes |= _replace_container(folder, model, _container(folder, accelerator, server=True))
    if (options.min_replicas, options.max_replicas) != (None, None):
        scaling = compute["scaling"]
        replicas = _replicas(options, scaling["minReplica"], scaling["maxReplica"])
        changes |= replicas if scaling.get("scaleToZeroTimeout") else _with_idle_time(replicas)
    return changes


def describe_scaling(settings: dict[str, Any]) -> str:
    low, high = settings["min_replica"], settings["max_replica"]
    most = f"It runs at most {high} replica{'s' * (high > 1)}"
    if low:
        return f"{most} and at least {low}, so it is billed until you pause it."
    return f"{most}, and scales to zero after {IDLE_MINUTES} idle minutes."


def describe_container(settings: dict[str, Any]) -> str:
    return str(settings["custom_image"].get("url", "the default container"))
