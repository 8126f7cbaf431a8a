"""Run a folder's code in a process of its own."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from endpoint_handlers.console import Failure, indented
from endpoint_handlers.project.folders import Folder

# Either one makes a handler.py that was written for a custom container start its server.
_SERVER_SWITCHES = ("MODEL_ID", "PORT")


def handler_environment(**changes: str) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _SERVER_SWITCHES}
    return kept | changes


@contextlib.contextmanager
def staging_folder(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent, prefix=".staging-") as scratch:
        yield Path(scratch)


def _python_path(first: Path) -> str:
    return os.pathsep.join(filter(None, (str(first), os.environ.get("PYTHONPATH"))))


def run_staged(staged: Path, arguments: list[str], failure: str) -> str:
    """Run Python on staged code, which has its own `shared`. Gives what it printed."""
    done = subprocess.run(
        [sys.executable, "-P", *arguments],
        env=handler_environment(PYTHONPATH=_python_path(staged), HF_HUB_DISABLE_PROGRESS_BARS="1"),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    for cache in list(staged.rglob("__pycache__")):
        shutil.rmtree(cache)
    output = done.stdout.replace(f"{staged}/", "").strip()
    if done.returncode:
        raise Failure(f"{failure}:\n{indented(output.splitlines()[-15:])}")
    return output


def _script(folder: Folder, weights: str | None) -> tuple[list[str], dict[str, str]]:
    command = [sys.executable, str(folder.path / "handler.py")]
    if weights:
        command += ["--weights", str(Path(weights).expanduser())]
    # A folder outside the checkout has no shared/ beside it.
    return command, handler_environment(PYTHONPATH=_python_path(folder.root))


def smoke(folder: Folder, weights: str | None) -> None:
    command, environment = _script(folder, weights)
    if subprocess.run(command, env=environment).returncode:
        raise Failure(f"{folder.name} failed its smoke test.")


def serve(folder: Folder, weights: str | None, port: int) -> NoReturn:
    """Become the server, so that signals reach it."""
    command, environment = _script(folder, weights)
    os.execve(command[0], [*command, "--serve", "--port", str(port)], environment)
