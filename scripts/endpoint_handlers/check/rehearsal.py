"""Start the staged handler as each container does: from a read-only folder, and offline."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from endpoint_handlers.console import indented
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.files import File, place
from endpoint_handlers.project.processes import handler_environment

SCRIPT = Path(__file__).with_name("container_run.py")
CONTAINERS = {"default container": "default", "hf-serve": "hf-serve"}

_TIME_LIMIT_SECONDS = 3600
_OFFLINE_ADVICE = "It runs offline: what it loads must be in the repo, and found from handler.py."


def _state(repo: Path) -> dict[str, tuple[int, int]]:
    paths = (path for path in repo.rglob("*") if "__pycache__" not in path.parts)
    return {
        str(path.relative_to(repo)): (path.stat().st_size, path.stat().st_mtime_ns)
        for path in paths
        if not path.is_dir()
    }


@dataclass(frozen=True)
class Rehearsal:
    scratch: Path
    shape_only: bool
    downloads: bool  # the handler fetches base models, so the first start fills the Hub's cache

    @property
    def repo(self) -> Path:
        return self.scratch / "repository"

    def _command(self, container: str) -> tuple[list[str], dict[str, str]]:
        command = [sys.executable, "-P", str(SCRIPT), container, str(self.repo), str(self.repo)]
        command += ["--shape-only"] * self.shape_only
        environment = handler_environment(PYTHONPATH="")
        if not self.downloads:
            environment["HF_HUB_CACHE"] = str(self.scratch / "empty-cache")
        if not (self.downloads and container == "default"):
            environment["HF_HUB_OFFLINE"] = "1"
            command.append("--offline")
        return command, environment

    def run(self, container: str) -> Iterator[str]:
        """Yields what went wrong."""
        command, environment = self._command(container)
        before = _state(self.repo)
        try:
            done = subprocess.run(
                command,
                cwd=self.scratch,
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
            output = indented(done.stderr.replace(f"{self.repo}/", "").splitlines()[-12:])
            yield (
                f"The handler did not answer its sample (exit status {done.returncode}). Fix the "
                f"cause below. {_OFFLINE_ADVICE if '--offline' in command else ''}\n{output}"
            )
        # Permissions do not stop root.
        for name in sorted(dict(before.items() ^ _state(self.repo).items())):
            yield f"The handler wrote {name}, but its folder is read-only. Use a temporary one."


@contextlib.contextmanager
def rehearsal(
    files: Mapping[str, File], *, shape_only: bool, downloads: bool
) -> Iterator[Rehearsal]:
    with tempfile.TemporaryDirectory() as scratch:
        setting = Rehearsal(Path(scratch), shape_only, downloads)
        local = {name: hub_client.download(file) for name, file in files.items()}
        place(local, setting.repo, link_large=True)
        for path in (setting.repo, *setting.repo.rglob("*")):
            if not path.is_symlink():
                path.chmod(0o555 if path.is_dir() else 0o444)
        try:
            yield setting
        finally:
            for path in (setting.repo, *filter(Path.is_dir, setting.repo.rglob("*"))):
                path.chmod(0o755)
