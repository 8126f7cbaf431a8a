import sys

import pytest

from support import host
from support.classifier import FOLDER, tiny


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return host.staged(FOLDER, tmp_path_factory.mktemp("staged") / "repo", tiny())


@pytest.mark.parametrize(
    ("backend", "logged"), [("torch", "packed torch"), ("onnx", "repo/graph/classifier.graph")]
)
def test_the_staged_folder_passes_its_smoke_test(repo, backend, logged):
    done = host.run(sys.executable, "handler.py", cwd=repo, BACKEND=backend, HF_HUB_OFFLINE="1")
    assert logged in done.stderr and "Smoke test passed" in done.stderr
    assert "WARNING" not in done.stderr
