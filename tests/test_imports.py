"""Imports go one way, and the tooling knows no model by name."""

import ast

from support.handlers import ROOT
from support.host import FOLDERS

# Each may import those after it, and the modules at the top of shared/.
ORDER = ["serving", "speech", "speakers", "generation", "models", "kernels", "audio", "runtime"]
ORDER += ["finetunes", "checkpoints"]
PACKAGES = {file.parent.name for folder in FOLDERS for file in ROOT.glob(f"{folder}/*/__init__.py")}
# `python handler.py` starts the server, and reads a sample's audio.
ENTRY = ROOT / "shared" / "entry.py"


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def rank(part):
    part = "checkpoints" if part in ("checkpoint", "checkpoint.py") else part  # its public names
    return ORDER.index(part) if part in ORDER else len(ORDER)


def test_shared_imports_only_downwards():
    assert {file.parent.name for file in ROOT.glob("shared/*/__init__.py")} == set(ORDER)
    for file in set(ROOT.glob("shared/**/*.py")) - {ENTRY}:
        own = rank(file.relative_to(ROOT).parts[1])
        for top, *parts in imports(file):
            assert top not in {*PACKAGES, "endpoint_handlers", "bench", "handler"}, file
            assert top != "shared" or rank(parts[0]) >= own, f"{file} imports {parts}"


def test_a_folder_imports_no_other():
    assert len(PACKAGES) == len(FOLDERS)
    for folder in FOLDERS:
        others = {name for name in PACKAGES if not (ROOT / folder / name).exists()}
        for file in ROOT.glob(f"{folder}/**/*.py"):
            assert not {top for top, *_ in imports(file)} & {*others, "endpoint_handlers"}, file


def test_the_command_imports_no_model():
    for file in ROOT.glob("scripts/endpoint_handlers/**/*.py"):
        if "template" not in file.parts:
            assert not {top for top, *_ in imports(file)} & PACKAGES, file
            nodes = ast.walk(ast.parse(file.read_bytes()))
            assert not {str(n.value) for n in nodes if type(n) is ast.Constant} & {*FOLDERS}, file
