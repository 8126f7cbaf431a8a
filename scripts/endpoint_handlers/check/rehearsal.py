"""Start the staged handler as each container does: from a read-only folder, and offline."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from endpoint_handlers.console import indented
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.files import File, place
from endpoint_handlers.project.processes import handler_environment

SCRIPT = Path(__file__).with_name("container_run.py")
_CONTAINERS = {"default container": "default", "hf-serve": "hf-serve"}

_TIME_LIMIT_SECONDS = 3600
_OFFLINE_ADVICE = "It runs offline: what it loads must be in the repo, and found from handler.py."


def _state(repo: Path) -> dict[str, tuple[int, int]]:
    paths = (path for path in repo.rglob("*") if "__pycache__" not in path.parts)
    return {
        str(path.relative_to(repo)): (path.stat().st_size, path.stat().st_mtime_ns)
        for path in paths
        if not path.is_dir()
    }


def _run(repo: Path, container: str, *, shape_only: bool, downloads: bool) -> Iterator[str]:
    """Yields what went wrong."""
    command = [sys.executable, "-P", str(SCRIPT), container, str(repo), str(repo)]
    command += ["--shape-only"] * shape_only
    environment = handler_environment(PYTHONPATH="")
    if not downloads:
        environment["HF_HUB_CACHE"] = str(repo.with_name("empty-cache"))
    if not (downloads and container == "default"):
        environment["HF_HUB_OFFLINE"] = "1"
        command.append("--offline")
    before = _state(repo)
    try:
        done = subprocess.run(
            command,
            cwd=repo.parent,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        yield "The handler gave no reply in an hour. See where `smoke` hangs."
        return
    if done.returncode:
        output = indented(done.stderr.replace(f"{repo}/", "").splitlines()[-12:])
        yield (
            f"The handler did not answer its sample (exit status {done.returncode}). Fix the "
            f"cause below. {_OFFLINE_ADVICE if '--offline' in command else ''}\n{output}"
        )
    # Root can write to a read-only folder, so look for changes too.
    for name in sorted(dict(before.items() ^ _state(repo).items())):
        yield f"The handler wrote {name}, but its folder is read-only. Use a temporary one."


@contextlib.contextmanager
def rehearsal(
    files: Mapping[str, File], *, shape_only: bool, downloads: bool
) -> Iterator[dict[str, Iterator[str]]]:
    """Each container's findings. It starts when they are read.

    With `downloads` the handler fetches base models, so the first start fills the Hub's cache.
    """
    with tempfile.TemporaryDirectory() as scratch:
        repo = Path(scratch, "repository")
        local = {name: hub_client.download(file) for name, file in files.items()}
        place(local, repo, link_large=True)
        for path in (repo, *repo.rglob("*")):
            if not path.is_symlink():
                path.chmod(0o555 if path.is_dir() else 0o444)
        try:
            run = functools.partial(_run, repo, shape_only=shape_only, downloads=downloads)
            yield {name: run(container) for name, container in _CONTAINERS.items()}
        finally:
            for path in (repo, *filter(Path.is_dir, repo.rglob("*"))):
                path.chmod(0o755)
