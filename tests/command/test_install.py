"""The command, installed outside the checkout."""

import json
import shutil
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from endpoint_handlers.project.folders import find_folder
from support import host
from support.handlers import ROOT
from support.toy import append, read

RECORD = "endpoint-handlers.json"
PIP = (sys.executable, "-m", "pip")


def install(source, home):
    """The installed command. Its dependencies are this environment's, to save time."""
    host.run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=home)
    (site,) = home.glob("env/lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib") + "\n")
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed")
    host.run(home / "env/bin/python", "-m", "pip", "install", *options, source, cwd=home)
    logged_out = {"HF_TOKEN": "", "HF_TOKEN_PATH": str(home / "no-token")}
    command = home / "env/bin/endpoint-handlers"
    return lambda *arguments, cwd: host.run(command, *arguments, cwd=cwd, **logged_out).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repo with the working tree's files."""
    path = tmp_path_factory.mktemp("clone")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "dist")
    shutil.copytree(ROOT, path, ignore=ignored, dirs_exist_ok=True)
    shutil.copy(ROOT / ".gitignore", path)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.org")
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        host.run("git", *arguments, cwd=path)
    return path


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    host.run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", out, clone, cwd=out)
    return next(out.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def from_git(clone, tmp_path_factory):
    return install(f"git+{clone.as_uri()}", tmp_path_factory.mktemp("home"))


def test_the_wheel_has_one_top_level_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name.partition("/")[0] for name in archive.namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"endpoint_handlers"}


def requirements(file):
    return list(
        filter(None, (line.partition("#")[0].strip() for line in file.read_text().split("\n")))
    )


def test_it_depends_on_all_that_the_folders_require():
    def names(lines):
        return {canonicalize_name(Requirement(line).name).removesuffix("-gpu") for line in lines}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for file in (
        ROOT / folder / "requirements.txt" for folder in (*host.FOLDERS, "shared/serving")
    ):
        assert names(requirements(file)) <= names(project["dependencies"]), file
    for model in host.FOLDERS:
        # The start script installs the one for CUDA 13, which would replace a package of ours.
        own = ROOT / model / "requirements-cuda13.txt"
        for file in {*(ROOT / model).glob("requirements-*.txt")} - {own}:
            extra = file.stem.removeprefix("requirements-")
            assert project["optional-dependencies"][extra] == requirements(file)


@pytest.mark.long
def test_the_wheel_stages_what_the_checkout_does(from_wheel, clone, tmp_path):
    commit = host.run("git", "rev-parse", "HEAD", cwd=clone).stdout.strip()
    for model in host.FOLDERS:
        from_wheel("stage", model, "--out", model, cwd=tmp_path)
        installed = read(tmp_path / model)
        checkout = read(host.staged(clone / model, tmp_path / "checkout"))
        assert installed == checkout
        assert json.loads(installed[RECORD])["source_commit"] == commit


def test_the_wheel_gives_way_to_a_fork_from_any_folder_in_it(from_wheel, clone, tmp_path):
    commit = host.run("git", "rev-parse", "HEAD", cwd=clone).stdout.strip()
    fork = shutil.copytree(clone, tmp_path / "fork")
    for name in ("shared/errors.py", "custom_gpt/handler.py"):
        append(fork / name, "# forked\n")
    said = from_wheel("stage", "custom_gpt", "--out", tmp_path / "out", cwd=fork / "docs")
    assert f"{fork / 'custom_gpt'} (commit {commit}-dirty)" in said
    for name in ("shared/errors.py", "handler.py"):
        assert (tmp_path / "out" / name).read_text().endswith("# forked\n")


def test_a_new_folder_works_as_it_stands(from_wheel, tmp_path):
    from_wheel("new", "sixth", cwd=tmp_path)
    assert "positive" in from_wheel("smoke", "sixth", cwd=tmp_path)
    assert "ok     hf-serve" in from_wheel("publish", "sixth", "--dry-run", cwd=tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("model", host.FOLDERS)
@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_every_folder_works_from_either_install(request, source, model, tmp_path):
    command = request.getfixturevalue(source)
    assert json.loads(command("smoke", model, cwd=tmp_path))
    command("stage", model, "--out", "out", cwd=tmp_path)
    assert (tmp_path / "out/shared/entry.py").exists()
    weights = find_folder(str(ROOT / model)).weights("smoke")
    assert "a dry run" in command("publish", model, "--weights", weights, "--dry-run", cwd=tmp_path)
