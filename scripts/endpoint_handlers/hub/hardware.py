"""The platform's hardware: what a region has, and what it costs."""

from collections.abc import Iterable
from typing import Any

from huggingface_hub import InferenceEndpointHardware as Hardware

from endpoint_handlers.console import Failure, aligned, indented, warn
from endpoint_handlers.project import hub_client

_HOURS_A_MONTH = 730


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if round(amount, 2) == round(amount, 3) else f"${amount:,.3f}"


def _is_offered(hardware: Hardware, region: str | None) -> bool:
    statuses = (status for name, status in hardware.regions.items() if region in (None, name))
    return not hardware.deprecated and any(status != "not_available" for status in statuses)


def _table(choices: Iterable[Hardware]) -> str:
    rows = [
        [
            f"--instance-type {one.instance_type} --instance-size {one.instance_size}",
            f"{one.gpu_memory_gb or one.memory_gb or 0:g} GB",
            f"{dollars(one.price_per_hour)} an hour",
        ]
        for one in sorted(choices, key=lambda one: one.price_per_hour)
    ]
    return indented(aligned(rows))


def _refuse(wanted: dict[str, Any], found: Hardware | None, listed: list[Hardware]) -> None:
    region, name = wanted.get("region"), f"{wanted['instance_type']} {wanted['instance_size']}"
    regions = sorted({region for one in listed for region in one.regions})
    if region not in (None, *regions):
        raise Failure(f"There is no region {region!r}. Choose {' or '.join(regions)}.")
    elsewhere = [other for other in regions if found and _is_offered(found, other)]
    problem = f"{name} is not offered{f' in {region}' if region else ''}"
    problem += f", only in {', '.join(elsewhere)}" if elsewhere else ""
    offered = [one for one in listed if _is_offered(one, region)]
    alike = [one for one in offered if one.accelerator == wanted["accelerator"]]
    raise Failure(f"{problem}. Nothing was deployed. These are:\n{_table(alike or offered)}")


def _warn_of_idle_gpus(hardware: Hardware, listed: list[Hardware]) -> None:
    count, kind = hardware.num_accelerators, (hardware.instance_type, 1)
    single = [one for one in listed if (one.instance_type, one.num_accelerators) == kind]
    advice = "".join(
        f" --instance-size {one.instance_size} costs {dollars(one.price_per_hour)} an hour, and "
        f"--max-replicas {count} then uses as many GPUs when they are needed."
        for one in single[:1]
    )
    warn(
        f"{hardware.instance_type} {hardware.instance_size} has {count} GPUs, and a handler uses "
        f"one, so {count - 1} would stay idle.{advice}"
    )


def choose(namespace: str, wanted: dict[str, Any], *, is_new: bool) -> Hardware | None:
    """The list's entry for an endpoint's settings. Hardware that it has already is not refused."""
    try:
        with hub_client.attempt("list the platform's hardware"):
            listed = hub_client.api().list_inference_endpoints_hardware(namespace=namespace)
    except Failure as failure:
        warn(f"{failure}\nSo the hardware is not checked, and its price is not known.")
        return None
    name = f"{wanted['instance_type']}-{wanted['instance_size']}"
    found = next((one for one in listed if one.id == name), None)
    if is_new and not (found and _is_offered(found, wanted.get("region"))):
        _refuse(wanted, found, listed)
    if found is None:
        return None
    if found.accelerator == "gpu" and found.num_accelerators > 1:
        _warn_of_idle_gpus(found, listed)
    free = found.max_accelerators - found.used_accelerators * is_new
    if (replicas := max(0, free) // found.num_accelerators) < wanted["max_replica"]:
        warn(
            f"The quota of {namespace} leaves room for {replicas} of the {wanted['max_replica']} "
            f"replicas on {found.instance_type}. Hugging Face raises it on request."
        )
    return found


def describe_price(hardware: Hardware, low: int, high: int) -> str:
    price = hardware.price_per_hour
    text = f"A replica costs {dollars(price)} an hour"
    text += f", so {high} cost {dollars(price * high)}" * (high > 1)
    least, most = (f"${price * count * _HOURS_A_MONTH:,.0f}" for count in (low, high))
    return f"{text}. A month costs {most if low == high else f'from {least} to {most}'}."
