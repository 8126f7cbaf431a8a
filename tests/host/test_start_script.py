"""serve.sh, run as an endpoint's image runs it."""

import importlib.metadata
import shutil
import sys

import pytest

from support import host
from support.handlers import ROOT
from support.server import assert_serves_its_sample, started_by_its_script


# The script is the same in every folder, and the vLLM tests start whisper_vllm with it.
@pytest.mark.parametrize("model", host.long_except("bert_oja_skillless", pytest.mark.host))
def test_on_an_image_that_has_torch(model, host_repo, tmp_path):
    image = host.layer(ROOT / ".venv", tmp_path / "image")
    with started_by_its_script(host_repo(model), image) as server:
        assert_serves_its_sample(server, host_repo(model))
    assert "uv" not in host.packages(image)


@pytest.mark.long
def test_on_an_image_that_has_only_python(tmp_path):
    """Packages come from a folder of wheels here, so uv's choice of index is not exercised."""
    repo = host.staged("whisper_fr", tmp_path / "repository", "smoke")
    wheels, image = tmp_path / "wheels", tmp_path / "image"
    torch = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"
    download = ("-m", "pip", "download", "--dest", wheels, torch)
    host.run(sys.executable, *download, "--requirement", "requirements.txt", cwd=repo)
    host.run(sys.executable, "-m", "venv", image, cwd=tmp_path)
    with started_by_its_script(repo, image, UV_OFFLINE="1", UV_FIND_LINKS=str(wheels)) as server:
        assert_serves_its_sample(server, repo)
    assert {"torch", "uv"} <= host.packages(image).keys()
    shutil.rmtree(tmp_path)
