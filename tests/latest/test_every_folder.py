"""Each staged folder, on what pip gives today for the newest Python. `-rP` shows the versions."""

import shutil

import pytest
import soundfile

from endpoint_handlers.project.folders import Folder
from shared.entry import matches
from support import host
from support.audio import EVERYDAY_FORMATS, FORMATS, words
from support.handlers import ROOT
from support.server import assert_serves_its_sample, started_by_its_script

pytestmark = pytest.mark.latest
LATEST = ROOT / ".venv-latest"


@pytest.mark.parametrize("model", host.FOLDERS)
def test_it_answers_and_serves(model, tmp_path):
    repo = host.staged(model, tmp_path / "repository", "smoke")
    smoke = Folder.read(repo).table("smoke")
    image = host.layer(LATEST, tmp_path / "image")
    # A slim image has no compiler.
    with started_by_its_script(repo, image, PIP_ONLY_BINARY=":all:") as server:
        print(host.describe(image, LATEST))
        assert_serves_its_sample(server, repo)
        if "audio" in smoke:
            speech = soundfile.read(repo / smoke["audio"], dtype="float32")[0]
            (expected,) = smoke["expect"].values()
            transcribe = server.openai().audio.transcriptions.create
            for name in EVERYDAY_FORMATS:
                file = FORMATS[name](speech)
                assert words(transcribe(file=file, model="any").text) == words(expected), name
        # A fast path that fails on a new library falls back, and says so.
        assert "WARNING " not in server.log.replace("WARNING: ", ""), server.log
    assert matches(host.answer(repo, image / "bin/python"), smoke["expect"])
    shutil.rmtree(tmp_path)
