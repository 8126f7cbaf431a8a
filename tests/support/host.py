"""Run staged folders outside the checkout, in .venv or in the default container's versions."""

import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections import ChainMap
from importlib.metadata import distributions

import pytest
from filelock import FileLock
from packaging.utils import canonicalize_name

from endpoint_handlers.project.folders import Folder, find_folder
from endpoint_handlers.project.staging import stage
from support.handlers import ROOT

HOST = ROOT / ".venv-host"
FOLDERS = sorted(manifest.parent.name for manifest in ROOT.glob("*/endpoint.toml"))

# .venv-host is installed without bytecode, so it has to be able to write its own.
_DROPPED = ("PYTHONPATH", "MODEL_ID", "PORT", "PYTHONDONTWRITEBYTECODE")


def staged(model, out, weights=None, bundle=False):
    """Stage a folder into `out`. "smoke" stands for its smoke weights."""
    folder = model if isinstance(model, Folder) else find_folder(str(ROOT / model))
    source = folder.weights("smoke") if weights == "smoke" else weights and str(weights)
    stage(folder, out, source, bundle=bundle)
    return out


def run(python, *arguments, cwd, **environment):
    """Run Python where the checkout cannot be imported, and give what it printed."""
    kept = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    command = [str(part) for part in (python, *arguments)]
    done = subprocess.run(command, cwd=cwd, env=kept | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def answer(repo, python=sys.executable, **environment):
    """The reply that `python handler.py` gives in a repo."""
    return json.loads(run(python, "handler.py", cwd=repo, **environment).stdout)


def _site_packages(environment):
    return next(environment.glob("lib/python3.??/site-packages"))


def packages(environment):
    found = distributions(path=[str(_site_packages(environment))])
    return {canonicalize_name(package.name): package.version for package in found}


def describe(*environments):
    """The versions of Python and of each package, where an earlier environment hides a later."""
    python = run(environments[0] / "bin/python", "--version", cwd=ROOT).stdout.strip()
    versions = ChainMap(*map(packages, environments))
    return ", ".join([python, *(f"{name} {versions[name]}" for name in sorted(versions))])


def layer(base, environment):
    """A new environment that sees the packages of `base`. What pip adds or replaces lands in it."""
    run(base / "bin/python", "-m", "venv", "--without-pip", environment, cwd=ROOT)
    (_site_packages(environment) / "base.pth").write_text(f"{_site_packages(base)}\n")
    return environment


@functools.cache
def overlay(requirements):
    """An environment that sees .venv-host's packages, with these requirements installed over them.

    As in the container, pip gets no constraints.
    """
    assert (HOST / ".installed").exists(), "Run `make test-host`, which builds .venv-host"
    environment = HOST / "overlays" / hashlib.sha256(requirements.encode()).hexdigest()[:16]
    with FileLock(HOST / f"{environment.name}.lock"):  # workers share the overlays
        if not (environment / ".installed").exists():
            shutil.rmtree(environment, ignore_errors=True)
            layer(HOST, environment)
            (environment / "requirements.txt").write_text(requirements)
            install = ("-m", "pip", "install", "--no-compile", "-r", "requirements.txt")
            run(environment / "bin/python", *install, cwd=environment)
            (environment / ".installed").touch()
    return environment


def host_python(model):
    """The Python of the default container, once it has installed a folder's requirements."""
    return overlay((ROOT / model / "requirements.txt").read_text()) / "bin/python"


def long_except(folder, marks=()):
    """Every folder as a parameter. The one named has `marks`, and the rest are for test-long."""
    return [
        pytest.param(one, marks=marks if one == folder else pytest.mark.long) for one in FOLDERS
    ]


def make(*arguments):
    """Run a target in this environment, without refreshing it."""
    programs = os.path.dirname(sys.executable)
    command = ("make", "--old-file=.venv/.installed", f"BIN={programs}", "--silent", *arguments)
    return run(*command, cwd=ROOT, MAKEFLAGS="", ARGS="").stdout
