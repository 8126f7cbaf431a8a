"""Hold the settings that `deploy` is given to the code of the commit that will read them."""

import difflib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

from endpoint_handlers.console import Failure, warn
from endpoint_handlers.hub.variables import Variables
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.files import Digest, File
from endpoint_handlers.project.folders import Folder, make_shared_importable
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.setting_names import Reading, find_settings

# The libraries read variables of their own, so under these only a near miss of ours is a mistake.
_LIBRARY_PREFIXES = ("HF_", "VLLM_", "TORCH_", "PYTORCH_", "CUDA_", "OMP_", "MKL_", "PIP_", "UV_")
_ALIKE, _NEARLY_SAME = 0.66, 0.9  # difflib's ratio. CACHE_MB and CACHE_MEGABYTES have 0.7
_DOWNLOADS = 8


def _sources(folder: Folder, snapshot: Snapshot) -> dict[str, bytes]:
    """Only the files that differ from this machine's are downloaded."""

    def nearest(name: str) -> File:
        local = (folder.root if name.startswith("shared/") else folder.path) / name
        same = local.is_file() and snapshot.files[name].digest.matches(Digest.of(local))
        return local if same else snapshot.files[name]

    names = [name for name in snapshot.files if name.endswith(".py")]
    with disable_progress_bars(), ThreadPoolExecutor(_DOWNLOADS) as pool:
        files = pool.map(hub_client.download, map(nearest, names))
        return dict(zip(names, map(Path.read_bytes, files), strict=True))


def _refusal(name: str, value: str, reading: Reading) -> str | None:
    """What start-up would say of this value."""
    make_shared_importable()
    from shared import values
    from shared.errors import RequestError

    bounds = reading.bounds
    try:
        if reading.reader == "env_integer":
            values.to_integer(name, value, bounds.get("low", 0), bounds.get("high", 2**53))
        elif reading.reader == "env_flag":
            values.to_flag(name, value)
        elif reading.reader == "env_choice" and "choices" in bounds:
            values.to_choice(name, value, bounds["choices"])
    except RequestError as error:
        return f"{error}."
    return None


def _misspelling(name: str, known: list[str], repo: str) -> str | None:
    of_library = name.startswith(_LIBRARY_PREFIXES)
    cutoff = _NEARLY_SAME if of_library else _ALIKE
    if close := difflib.get_close_matches(name.upper(), known, 1, cutoff):
        return f"{repo} does not read {name}. Did you mean {close[0]}?"
    if not of_library:
        warn(f"The code in {repo} does not read {name}. Its settings are {', '.join(known)}.")
    return None


def check_variables(
    folder: Folder,
    snapshot: Snapshot,
    variables: Variables,
    *,
    default_container: bool,
    force: bool,
) -> None:
    if not (given := variables.env | variables.secrets):
        return
    known, problems = find_settings(_sources(folder, snapshot)), []
    for name, value in given.items():
        if name not in known:
            problems.append(_misspelling(name, sorted(known), snapshot.repo))
            continue
        refusals = [_refusal(name, value.strip(), one) for one in known[name] if one.is_typed]
        if value.strip() and refusals and all(refusals):  # an empty one leaves the default
            secret = f"The value of {name} would be refused at start-up."
            problems.append(secret if name in variables.secrets else refusals[0])
        if default_container and all(reading.in_server for reading in known[name]):
            warn(f"Only the project's server reads {name}, so it has no effect without --server.")
    if (found := "\n".join(filter(None, problems))) and not force:
        raise Failure(f"{found}\nNothing was deployed. If it is meant, add --force.")
    if found:
        warn(found)
