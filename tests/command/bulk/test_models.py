"""The real handlers, in this process and behind both kinds of server."""

import json
import shutil
from unittest import mock

import pysubs2
import pytest

from endpoint_handlers.bulk import blocks
from endpoint_handlers.client.models import LocalModel
from endpoint_handlers.project.folders import all_folders
from support import classifier, gpt
from support.audio import clip_file
from support.bulk import Container, rows_of, sheet_rows, workbook
from support.handlers import make_handler
from support.server import serving
from support.toy import read, write
from support.whisper import TINY, folder

CLASSIFIER = {"BACKEND": "torch", "DTYPE": "float32", "DEVICE": "cpu", "THREADS": "1"}


def test_the_classifier_gives_its_handlers_scores(run, tmp_path):
    weights, texts = classifier.tiny(), ["a good team", "long hours", "python and sql"]
    write(tmp_path, {"a.txt": "\n".join(texts)})
    arguments = ("bert_oja_skillless", "a.txt", "--weights", weights, "--format", "csv")
    rows = run(*arguments, **CLASSIFIER).rows
    expected = classifier.start(weights)({"inputs": texts})
    assert [float(row["score_LABEL_1"]) for row in rows] == [one[1]["score"] for one in expected]


def test_a_workbook_of_html_adverts_becomes_a_sheet_of_sentences_and_resumes(run, monkeypatch):
    adverts = ["<h1>Needs</h1><ul><li>SQL &amp; Go. Java</ul>", None, "<script>x</script>", "<p>Go"]
    workbook("a.xlsx", S=[["id", "text"], *([(n, "000"), one] for n, one in enumerate(adverts))])
    arguments = ("bert_oja_skillless", "a.xlsx", "--weights", classifier.tiny(), "--out", "b.xlsx")
    arguments += ("--each", "sentence", "-p", "html=true")
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 1)
    ask = LocalModel.ask

    def until_the_third(model, inputs, parameters):
        if inputs == [adverts[2]]:
            raise KeyboardInterrupt
        return ask(model, inputs, parameters)

    with mock.patch.object(LocalModel, "ask", until_the_third):
        run(*arguments, status=130, **CLASSIFIER)
    assert "Resuming after 2 of 4" in run(*arguments, **CLASSIFIER).err
    rows = sheet_rows("b.xlsx")
    assert [(row["id"], row["sentence_number"], row["sentence"]) for row in rows] == [
        ("000", 1, "Needs"),
        ("000", 2, "SQL & Go."),
        ("000", 3, "Java"),
        ("001", None, None),
        ("002", None, None),
        ("003", 1, "Go"),
    ]
    rows = [row for row in rows if row["sentence"]]
    assert all(row["plain_text"][row["start"] : row["end"]] == row["sentence"] for row in rows)
    expected = classifier.reference(classifier.tiny(), [row["sentence"] for row in rows])
    assert [row["label"] for row in rows] == [f"LABEL_{n}" for n in expected.argmax(1)]
    assert [row["score_LABEL_1"] for row in rows] == pytest.approx(expected[:, 1], abs=1e-4)


def test_a_sentences_offsets_count_in_its_cell(run, tmp_path):
    write(tmp_path, {"a.csv": 'text\n"\n  Know SQL. Use <br> tags."\n•\n'})
    arguments = ("bert_oja_skillless", "a.csv", "--weights", classifier.tiny())
    outcome = run(*arguments, "--each", "sentence", **CLASSIFIER)
    *rows, empty = outcome.rows
    cut = [row["text"][int(row["start"]) : int(row["end"])] for row in rows]
    assert cut == [row["sentence"] for row in rows] == ["Know SQL.", "Use <br> tags."]
    assert (empty["text"], empty["sentence"], "result" in empty) == ("•", "", False)
    assert "-p html=true" in outcome.err


def test_pairs_come_from_two_columns_or_from_text_pair(run, tmp_path):
    pairs = [{"text": "Which skills?", "text_pair": "Welding"}, {"text": "Alone"}]
    table = "text,Answer\nWhich skills?,Welding\nAlone,\n"
    write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, pairs)), "a.csv": table})
    expected = classifier.reference(classifier.tiny(), pairs)[:, 1]
    for source in (["a.jsonl"], ["a.csv", "--pair-column", "answer"]):
        arguments = ("bert_oja_skillless", *source, "--weights", classifier.tiny())
        rows = run(*arguments, "--format", "csv", **CLASSIFIER).rows
        assert [float(row["score_LABEL_1"]) for row in rows] == pytest.approx(expected, abs=1e-4)


def test_gpt_gives_the_same_rows_here_and_in_the_default_container(run, tmp_path):
    weights = tmp_path / "weights"
    weights.mkdir()
    gpt.save_bare(weights, gpt.nano_state(gpt.reference()), **gpt.SHAPE)
    gpt.save_tokenizer(weights)
    write(tmp_path, {"a.txt": "one\n" + "far too long " * 3 + "\ntwo "})
    arguments = ("custom_gpt", "a.txt", "--format", "csv", "-p", "max_length=30")
    here = run(*arguments, "--weights", weights, status=3, DTYPE="float32")
    assert [row["generated_text_4"][:3] for row in here.rows] == ["one", "", "two"]
    assert here.rows[2]["generated_text_1"].startswith(here.rows[2]["text"]) and "two ," in here.out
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


def test_a_local_file_has_no_limit_unless_one_is_set(run, recordings):
    with open("in/a.flac", "ab") as stream:
        stream.write(bytes(26 * 2**20))
    arguments = ("whisper_fr", "in/a.flac", "--weights", folder(TINY), "-p", "language=en")
    with mock.patch("shared.audio.inputs.AudioLimits.seconds", 1):
        assert "only person" in run(*arguments).out
    assert "too large (max 25MB)" in run(*arguments, status=3, MAX_FILE_MB="25").err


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
