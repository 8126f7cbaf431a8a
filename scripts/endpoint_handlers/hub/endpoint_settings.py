"""What `deploy` asks of the platform: hardware, container and scaling, as plain values.

The keys are the arguments of huggingface_hub's calls that create and update an endpoint.
"""

import math
from typing import Any

from endpoint_handlers.console import Failure, warn
from endpoint_handlers.hub.options import DeployOptions
from endpoint_handlers.project.folders import MANIFEST, Folder
from endpoint_handlers.project.server_container import (
    SERVER_COMMAND,
    SERVER_ENV,
    SERVER_IMAGES,
    SERVER_PORT,
)

IDLE_MINUTES = 15

_DEFAULT_IMAGE: dict[str, Any] = {"huggingface": {}}
_HARDWARE = ("accelerator", "instance_type", "instance_size")
_METRICS = {"pending": "pendingRequests", "hardware": "hardwareUsage"}


def _recommended_hardware(folder: Folder) -> dict[str, Any]:
    table = folder.table("deploy")
    if not all(key in table for key in _HARDWARE):
        raise Failure(f"{folder.name}/{MANIFEST} needs {', '.join(_HARDWARE)} under [deploy].")
    return {key: table[key] for key in _HARDWARE}


def _chosen_hardware(options: DeployOptions, accelerator: str) -> dict[str, Any]:
    """`accelerator` is the one that the endpoint has, or would have."""
    asked = {key: getattr(options, key) for key in ("region", "instance_type", "instance_size")}
    if options.instance_type:
        asked["accelerator"] = "gpu" if options.instance_type.startswith("nvidia") else "cpu"
        if (accelerator, asked["accelerator"]) == ("cpu", "gpu"):
            # A size counts cores on a CPU, and on a GPU it counts cards, of which one is used.
            asked["instance_size"] = options.instance_size or "x1"
    return {key: value for key, value in asked.items() if value}


def server_image(accelerator: str) -> str:
    return SERVER_IMAGES["gpu" if accelerator == "gpu" else "cpu"]


def _container(folder: Folder, accelerator: str, *, server: bool) -> dict[str, Any]:
    """The project's server, the folder's own image, or the default container."""
    table = folder.table("deploy")
    env = table.get("env", {}) | (table.get("gpu_env", {}) if accelerator == "gpu" else {})
    if server or table.get("server"):
        url = server_image(accelerator)
        image = {"url": url, "port": SERVER_PORT, "healthRoute": "/health"}
        env |= SERVER_ENV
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


def _measure(options: DeployOptions, present: dict[str, Any]) -> dict[str, Any]:
    """What replicas are added by. A threshold that is not given is the platform's own."""
    metric, threshold = _METRICS.get(options.scale_on or ""), options.scale_threshold
    if threshold is None:
        is_new = metric not in (None, present.get("scaling_metric"))
        return {"scaling_metric": metric, "scaling_threshold": None} if is_new else {}
    if not (metric := metric or present.get("scaling_metric")):
        raise Failure("--scale-threshold needs --scale-on pending or --scale-on hardware.")
    if metric == _METRICS["hardware"] and not 1 <= threshold <= 100:
        raise Failure("For hardware, --scale-threshold is a percentage from 1 to 100, such as 80.")
    if not 0 < threshold < math.inf:
        raise Failure("--scale-threshold must be above 0, such as 1.5 pending requests a replica.")
    return {"scaling_metric": metric, "scaling_threshold": threshold}


def _scaling(options: DeployOptions, settings: dict[str, Any]) -> dict[str, Any]:
    """The options that tune the scaling of an endpoint with these settings."""
    changes = _measure(options, settings)
    if changes and settings["max_replica"] == 1:
        warn("With one replica at most, nothing scales. Add --max-replicas.")
    if options.idle_minutes is None:
        return changes
    if settings["min_replica"]:
        raise Failure("--idle-minutes needs --min-replicas 0, or the endpoint never sleeps.")
    return changes | {"scale_to_zero_timeout": options.idle_minutes}


def recommended(folder: Folder, options: DeployOptions) -> dict[str, Any]:
    """The folder's hardware, container and replicas, but for what the options change."""
    hardware = _recommended_hardware(folder)
    hardware |= _chosen_hardware(options, hardware["accelerator"])
    container = _container(folder, hardware["accelerator"], server=options.server)
    return hardware | container | _with_idle_time(_replicas(options, 0, 1))


def for_creation(folder: Folder, options: DeployOptions) -> dict[str, Any]:
    settings = {"region": "us", "type": options.access or "private"} | recommended(folder, options)
    settings |= _scaling(options, settings)
    return {key: value for key, value in settings.items() if value not in ([], {}, None)}


def of_endpoint(described: dict[str, Any]) -> dict[str, Any]:
    """From the platform's description. It names the secrets, and does not give their values."""
    model, compute = described["model"], described["compute"]
    scaling, image = compute["scaling"], model.get("image") or _DEFAULT_IMAGE
    measure = scaling.get("measure") or {}
    metric = next((metric for metric in _METRICS.values() if metric in measure), None)
    return {
        "type": described["type"],
        "region": compute.get("geoRegion"),
        "accelerator": compute["accelerator"],
        "instance_type": compute["instanceType"],
        "instance_size": compute["instanceSize"],
        "min_replica": scaling["minReplica"],
        "max_replica": scaling["maxReplica"],
        "scale_to_zero_timeout": scaling.get("scaleToZeroTimeout"),
        "scaling_metric": metric,
        "scaling_threshold": measure.get(metric),
        "revision": model["revision"],
        "custom_image": image.get("custom", image),
        "container_command": model.get("command") or [],
        "container_args": model.get("args") or [],
        "env": model.get("env") or {},
        "secrets": dict.fromkeys(model.get("secrets") or ()),
    }


def runs_server(settings: dict[str, Any]) -> bool:
    """On one of our images, of any version. An image of the user's own is theirs to change."""
    name = settings["custom_image"].get("url", "").partition(":")[0]
    ours = {image.partition(":")[0] for image in SERVER_IMAGES.values()}
    return settings.get("container_command") == SERVER_COMMAND and name in ours


def _replace_container(
    folder: Folder, present: dict[str, Any], container: dict[str, Any]
) -> dict[str, Any]:
    """Also clear what the old container needed. The user's own variables stay."""
    was_ours = SERVER_ENV | folder.table("deploy").get("gpu_env", {})
    kept = {name: value for name, value in present["env"].items() if was_ours.get(name) != value}
    changes: dict[str, Any] = {"env": kept | container["env"]}  # an update replaces the table
    return container | changes | ({"container_args": []} if present["container_args"] else {})


def _asked_changes(
    folder: Folder, options: DeployOptions, present: dict[str, Any]
) -> dict[str, Any]:
    changes = _chosen_hardware(options, present["accelerator"])
    accelerator = changes.get("accelerator", present["accelerator"])
    # Our server has one image for a GPU and another for a CPU.
    moves = accelerator != present["accelerator"]
    if options.server or (moves and runs_server(present)):
        container = _container(folder, accelerator, server=True)
        if runs_server(present):  # it has had the folder's variables, and may have changed them
            stays = present["env"].keys() - SERVER_ENV.keys()
            container["env"] |= {name: present["env"][name] for name in stays & {*container["env"]}}
        changes |= _replace_container(folder, present, container)
    if (options.min_replicas, options.max_replicas) != (None, None):
        replicas = _replicas(options, present["min_replica"], present["max_replica"])
        changes |= replicas if present["scale_to_zero_timeout"] else _with_idle_time(replicas)
    return changes


def for_update(folder: Folder, options: DeployOptions, described: dict[str, Any]) -> dict[str, Any]:
    """`described` is the endpoint as the platform describes it."""
    present = of_endpoint(described)
    if options.reset:
        changes = _replace_container(folder, present, recommended(folder, options))
    else:
        changes = _asked_changes(folder, options, present)
    changes |= _scaling(options, present | changes)
    if options.access not in (None, present["type"]):
        changes["type"] = options.access
    # A script that repeats its options must not restart the endpoint each time.
    return {} if present | changes == present and not options.reset else changes


def describe_scaling(settings: dict[str, Any]) -> str:
    low, high = settings["min_replica"], settings["max_replica"]
    most = f"It runs at most {high} replica{'s' * (high > 1)}"
    if low:
        return f"{most} and at least {low}, so it is billed until you pause it."
    return f"{most}, and scales to zero after {settings['scale_to_zero_timeout']} idle minutes."


def describe_container(image: dict[str, Any]) -> str:
    return str(image.get("url", "the default container"))
