import json

import pytest

from endpoint_handlers.check import containers
from endpoint_handlers.check.rehearsal import SCRIPT
from endpoint_handlers.project.folders import Folder
from support import host

pytestmark = pytest.mark.host
every_folder = pytest.mark.parametrize("model", host.FOLDERS)


def test_the_environment_has_the_versions_that_check_assumes():
    pinned = dict(containers.PINNED["the 2025 default container"])
    del pinned["torch"]
    assert pinned.items() <= host.packages(host.HOST).items()
    assert host.packages(host.HOST)["numpy"].startswith("1.26.")


@every_folder
def test_requirements_change_no_package_of_the_container(model, host_repo):
    overlay = host.overlay((host_repo(model) / "requirements.txt").read_text())
    assert not host.packages(overlay).keys() & host.packages(host.HOST).keys()


def test_an_overlay_shows_a_requirement_that_would_change_one():
    overlay = host.overlay("ml_dtypes>=0.6\n")  # which onnx would take, if it were left to choose
    assert "numpy" in host.packages(overlay).keys() & host.packages(host.HOST).keys()


@every_folder
def test_the_container_gets_the_right_answer(model, host_repo, tmp_path):
    repo = host_repo(model)
    arguments = ["-P", SCRIPT, "default", repo, repo]
    if Folder.read(repo).table("weights").get("downloads"):
        environment = {}
    else:
        environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
        arguments.append("--offline")
    # The script fails unless the reply is the one that endpoint.toml expects.
    done = host.run(host.host_python(model), *arguments, cwd=tmp_path, **environment)
    assert json.loads(done.stdout)
