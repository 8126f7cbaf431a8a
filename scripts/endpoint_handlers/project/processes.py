"""Run a folder's handler.py as a script."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from endpoint_handlers.console import Failure
from endpoint_handlers.project.folders import Folder

# Either one makes a handler.py that was written for a custom container start its server.
_SERVER_SWITCHES = ("MODEL_ID", "PORT")


def handler_environment(**changes: str) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _SERVER_SWITCHES}
    return kept | changes


def _script(folder: Folder, weights: str | None) -> tuple[list[str], dict[str, str]]:
    command = [sys.executable, str(folder.path / "handler.py")]
    if weights:
        command += ["--weights", str(Path(weights).expanduser())]
    # A folder outside the checkout has no shared/ beside it.
    path = filter(None, (str(folder.root), os.environ.get("PYTHONPATH")))
    return command, handler_environment(PYTHONPATH=os.pathsep.join(path))


def smoke(folder: Folder, weights: str | None) -> None:
    command, environment = _script(folder, weights)
    if subprocess.run(command, env=environment).returncode:
        raise Failure(f"{folder.name} failed its smoke test.")


def serve(folder: Folder, weights: str | None, port: int) -> NoReturn:
    """Become the server, so that signals reach it."""
    command, environment = _script(folder, weights)
    os.execve(command[0], [*command, "--serve", "--port", str(port)], environment)
