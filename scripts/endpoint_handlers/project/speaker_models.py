"""`--bundle` in a speech folder: put the speaker models in the repo, so that it needs no Hub."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from endpoint_handlers.console import Failure, say, warn
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.processes import handler_environment

_FOLDER = "speaker_models/"
_READER = "shared/speakers/sources.py"  # a repo that has this file looks in that folder


def among(names: Iterable[str]) -> list[str]:
    """The bundle's files."""
    return [name for name in names if name.startswith(_FOLDER)]


def are_all_to_bundle(folder: Folder, vendored: Iterable[str]) -> bool:
    """Otherwise `--bundle` also asks for base models, which a folder's stage hook fetches."""
    return _READER in vendored and "hook" not in folder.table("stage")


def bundle(folder: Folder, out: Path) -> None:
    """Add them to the staged code in `out`, if that has a use for them."""
    if not (out / _READER).exists() or (out / _FOLDER).exists():
        return
    done = subprocess.run(
        [sys.executable, "-B", "-P", "-m", "shared.speakers.bundle", str(out)],
        env=handler_environment(PYTHONPATH=str(folder.root)),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if not done.returncode:
        say("Bundled the speaker models.")
        for line in done.stdout.splitlines():
            warn(line)
        return
    problem = "The speaker models were not bundled: " + done.stderr.strip().rpartition("\n")[2]
    if are_all_to_bundle(folder, [_READER]):
        raise Failure(problem)
    warn(problem)  # whoever bundles base models may have no use for speakers
