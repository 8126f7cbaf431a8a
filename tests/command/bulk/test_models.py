"""The real handlers, in this process and behind both kinds of server."""

import shutil

import pysubs2
import pytest

from endpoint_handlers.project.folders import all_folders
from support import classifier, gpt
from support.audio import clip_file
from support.bulk import Container, rows_of
from support.handlers import make_handler
from support.server import serving
from support.toy import read, write
from support.whisper import TINY, folder


def test_the_classifier_gives_its_handlers_scores(run, tmp_path):
    weights, texts = classifier.tiny(), ["a good team", "long hours", "python and sql"]
    write(tmp_path, {"a.txt": "\n".join(texts)})
    arguments = ("bert_oja_skillless", "a.txt", "--weights", weights, "--format", "csv")
    rows = run(*arguments, BACKEND="torch", DTYPE="float32", DEVICE="cpu", THREADS="1").rows
    expected = classifier.start(weights)({"inputs": texts})
    assert [float(row["score_LABEL_1"]) for row in rows] == [one[1]["score"] for one in expected]


def test_gpt_gives_the_same_rows_here_and_in_the_default_container(run, tmp_path):
    weights = tmp_path / "weights"
    weights.mkdir()
    gpt.save_bare(weights, gpt.nano_state(gpt.reference()), **gpt.SHAPE)
    gpt.save_tokenizer(weights)
    write(tmp_path, {"a.txt": "one\n" + "far too long " * 3 + "\ntwo"})
    arguments = ("custom_gpt", "a.txt", "--format", "csv", "-p", "max_length=30")
    here = run(*arguments, "--weights", weights, status=3, DTYPE="float32")
    assert [row["generated_text_4"][:3] for row in here.rows] == ["one", "", "two"]
    assert "leaves no room" in here.rows[1]["error"]
    with Container(make_handler("custom_gpt", weights, DTYPE="float32")).serving() as stand_in:
        assert run(*arguments, "--url", stand_in.url, status=3).out == here.out


@pytest.fixture
def recordings(tmp_path):
    write(tmp_path / "in", {"broken.wav": "not audio"})
    shutil.copy(clip_file("en-conf-onlyperson"), tmp_path / "in/a.flac")
    return write(tmp_path, {"refs/a.txt": "you are currently the only person in this conference"})


def test_whisper_writes_subtitles_and_goes_past_a_broken_file(run, recordings):
    arguments = ("in", "--out", "out", "--format", "srt", "--references", "refs")
    err = run("whisper_vllm", *arguments, "--weights", folder(TINY), status=3).err
    assert list(read(recordings / "out")) == ["a.srt"]
    assert [cue.plaintext for cue in pysubs2.load("out/a.srt")] == [
        "You are currently the only\nperson in this conference."
    ]
    assert "0.00% (0 errors in 9 words, on 1 of 2 files)" in err


def test_whisper_fr_returns_error_objects_in_the_default_container(run, recordings):
    with Container(make_handler("whisper_fr", folder(TINY)), speech=True).serving() as stand_in:
        outcome = run("whisper_fr", "in", "--url", stand_in.url, "-p", "language=en", status=3)
    good, broken = rows_of(outcome.out, "\t")
    assert "only person" in good["text"]
    assert broken["error"].startswith("Transcription error")


@pytest.mark.long
@pytest.mark.parametrize("model", all_folders(), ids=lambda model: model.name)
def test_every_folder_gives_the_same_here_and_from_its_server(run, tmp_path, model):
    smoke, weights = model.table("smoke"), model.weights("smoke")
    if "audio" in smoke:
        arguments = (model.name, model.path / smoke["audio"], "--format", "vtt")
    else:
        arguments = (model.name, write(tmp_path, {"a.txt": "A good team\nOne day"}) / "a.txt")
    here = run(*arguments, "--weights", weights).out
    assert len(here.splitlines()) >= 3
    with serving(model.name, weights) as server:
        assert run(*arguments, "--url", server.url).out == here
