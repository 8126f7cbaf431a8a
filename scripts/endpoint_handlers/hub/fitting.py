"""Whether a repo's model fits an instance, from its weights' headers and start-up's own sums."""

from collections.abc import Iterator
from typing import Any

from huggingface_hub import InferenceEndpointHardware as Hardware

from endpoint_handlers.console import Failure, say, warn
from endpoint_handlers.hub.target import TargetRepo
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.files import HubFile
from endpoint_handlers.project.folders import Folder, make_shared_importable
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.weights import base_models, tensor_files

_MIB, _GIB_IN_MIB = 2**20, 1024
_LIBRARIES = 450  # MiB of Python, torch and the server
_CUDA = 1536  # MiB of its context, and of the share of a card that the engine leaves free
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def _weight_files(folder: Folder, target: TargetRepo) -> Iterator[HubFile]:
    """The repo's own, and those of its base models, whether or not they are bundled."""
    head = target.head
    yield from (head.files[name] for name in tensor_files(head.files))
    named = base_models(folder, target.own_weights(folder))
    for role in folder.base_models:
        inside = (name for name in head.files if name.startswith(f"{role}/"))
        files = {name.partition("/")[2]: head.files[name] for name in inside}
        if not files and role in named:
            files = Snapshot.read(named[role]).files
        yield from (files[name] for name in tensor_files(files))


def _parameters(file: HubFile) -> int:
    if not file.path.endswith(".safetensors"):  # taken as float32. An index is too small to matter
        return file.size // 4
    with hub_client.attempt(f"read the header of {file.path} in {file.repo}"):
        header = hub_client.api().parse_safetensors_file_metadata(
            file.repo, file.path, revision=file.revision
        )
    return sum(header.parameter_count.values())


def estimate(
    folder: Folder, parameters: int, env: dict[str, str], *, on_gpu: bool, server: bool
) -> tuple[float, float]:
    """The MiB that it takes to start, and under load. On a GPU, of the card's memory."""
    make_shared_importable()
    from shared.errors import StartupError
    from shared.runtime.footprint import BUSY_REQUESTS, Footprint, Needs

    try:
        needs = Needs.of(folder.table("memory"))
    except StartupError as error:
        raise Failure(f"{folder.name}: {error}") from error
    usual = 2 if on_gpu else needs.bytes_a_parameter or 4
    weights = parameters * _BYTES.get(env.get("DTYPE", "").strip().lower(), usual) / _MIB
    chosen = env.get("CACHE_MEGABYTES", "").strip()
    cache = int(chosen) if needs.cache and chosen.isdecimal() else needs.cache
    if on_gpu:  # whose cache takes what is left, and needs about as much as a CPU's to be useful
        return _CUDA + weights, _CUDA + weights + needs.batch + cache
    footprint = Footprint(_LIBRARIES + weights, cache, cache, needs)
    return footprint.loaded, footprint.busy(BUSY_REQUESTS if server else 1)


def check_fit(
    folder: Folder,
    target: TargetRepo,
    hardware: Hardware,
    settings: dict[str, Any],
    *,
    server: bool,
    force: bool,
) -> None:
    on_gpu = hardware.accelerator == "gpu"
    one_card = (hardware.gpu_memory_gb or 0) / hardware.num_accelerators
    if not (gigabytes := one_card if on_gpu else hardware.memory_gb):
        return
    try:
        parameters = sum(map(_parameters, _weight_files(folder, target)))
    except Failure as failure:
        return warn(f"{failure}\nSo the memory is not checked.")
    least, busy = (
        megabytes / _GIB_IN_MIB
        for megabytes in estimate(folder, parameters, settings["env"], on_gpu=on_gpu, server=server)
    )
    declared = bool(folder.table("memory"))
    has = f"{hardware.instance_type} {hardware.instance_size} has {gigabytes:g} GB"
    said = f"The model needs about {least:.1f} GB to start"
    said += f", and up to {busy:.1f} GB under load" * declared
    said += f". {has}{' on a GPU' * on_gpu}."
    advice = ", or lower CACHE_MEGABYTES with --env" * ("cache" in folder.table("memory"))
    # A handler that declares nothing may well load its weights in a smaller form.
    if least > gigabytes and declared and not force:
        raise Failure(f"{said} Nothing was deployed. Choose a larger instance, or add --force.")
    if busy > gigabytes:
        return warn(f"{said} It may run out of memory. Choose a larger instance{advice}.")
    say(said)
