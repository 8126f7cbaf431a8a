"""`--bundle` puts the speaker models in a speech repo."""

import sys

import pytest

from endpoint_handlers.project.speaker_models import among
from shared.speakers.sources import EMBEDDING, SEGMENTATION
from support.speakers import assert_diarizes_offline, write_stand_in
from support.toy import REPO, add_hook, append, read, swap, toy_weights


@pytest.fixture(scope="module")
def segmentation():
    return SEGMENTATION.download(SEGMENTATION.default)


@pytest.fixture
def speaking(segmentation, hub, toy, tmp_path):
    """A folder that vendors the diarizer, and a Hub with both defaults at their revisions."""
    swap(toy / "endpoint.toml", "shared = []", 'shared = ["speakers/diarizer.py"]')
    files = {SEGMENTATION: segmentation, EMBEDDING: write_stand_in(tmp_path / "model.onnx")}
    for source, file in files.items():
        owner, name, path = source.default.split("/", 2)
        hub.push(f"{owner}/{name}", {path: file.read_bytes()})
        hub.repos[f"{owner}/{name}"].head.id = source.revision
        hub.push(f"{owner}/{name}", {path: b"a later upload"})
    return toy


@pytest.fixture(autouse=True)
def defaults(monkeypatch):
    for source in (SEGMENTATION, EMBEDDING):
        monkeypatch.delenv(source.setting, raising=False)


@pytest.mark.long
def test_a_staged_repo_has_the_pinned_models_and_their_licences(cli, speaking, tmp_path):
    cli("stage", "toy", "--out", "out", "--bundle")
    files = read(tmp_path / "out/speaker_models")
    assert b"CNRS" in files["segmentation.LICENSE"] and b"Apache" in files["embedding.LICENSE"]
    assert EMBEDDING.revision.encode() in files["NOTICE"]
    assert_diarizes_offline(tmp_path / "out", sys.executable)


@pytest.mark.usefixtures("no_rehearsal")
def test_a_users_own_model_is_published_and_a_later_publish_keeps_it(
    cli, hub, speaking, tmp_path, monkeypatch
):
    model = write_stand_in(tmp_path / "mine.onnx", author="me").read_bytes()
    hub.push("lab/voices", {"v2/mine.onnx": model, "LICENSE": "Ours."})
    hub.push(REPO, toy_weights())
    monkeypatch.setenv("SPEAKER_MODEL", "lab/voices/v2/mine.onnx")
    cli("publish", "toy", "--bundle")
    append(speaking / "handler.py", "# changed\n")
    cli("publish", "toy")
    assert "Nothing to publish" in cli("publish", "toy").output
    files = hub.files(REPO)
    assert len(among(files)) == 5
    assert files["speaker_models/embedding.graph"] == model
    assert files["speaker_models/embedding.LICENSE"] == b"Ours."


@pytest.mark.long
def test_a_missing_model_stops_the_stage_unless_base_models_are_bundled_too(
    cli, speaking, tmp_path, monkeypatch
):
    monkeypatch.setenv("SPEAKER_MODEL", "./absent.onnx")
    assert "Set SPEAKER_MODEL" in cli("stage", "toy", "--out", "out", "--bundle", ok=False).output
    assert not (tmp_path / "out").exists()
    add_hook(speaking, "")
    output = cli("stage", "toy", "--out", "out", "--bundle", "--weights", "toy/smoke").output
    assert "were not bundled" in output and not among(read(tmp_path / "out"))
