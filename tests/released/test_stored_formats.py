"""What users stored with the released commit opens whole."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from endpoint_handlers.project.record import PublishRecord
from support import asr, bulk, classifier, gpt, host
from support.handlers import make_handler

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize(
    ("name", "commit"),
    [("endpoint-handlers.json", "725651f"), ("endpoint-handlers-840ebeb.json", "840ebeb")],
)
def test_the_publish_record(name, commit):
    content = (STORED / name).read_bytes()
    record, expected = PublishRecord.parse(content, "the sample"), json.loads(content)
    assert (record.model, record.source_commit[:7]) == ("custom_gpt", commit)
    expected |= {"version": 2, "folder_commit": None, "converted_from": {}}
    expected["weights"].setdefault("base", None)
    assert json.loads(record.encode()) == expected
    assert PublishRecord.parse(record.encode(), "the sample") == record


def test_the_character_table(tmp_path):
    model = gpt.reference(vocab_size=32, bos_token_id=0, eos_token_id=0)
    gpt.save_bare(tmp_path, gpt.nano_state(model), n_head=4)
    shutil.copy(STORED / "characters.json", tmp_path)
    handler = make_handler("custom_gpt", tmp_path, DTYPE="float32")
    ((reply,),) = gpt.ask(handler, [list(range(32))], max_new_tokens=1, num_return_sequences=1)
    assert reply["generated_text"].startswith(gpt.CHARACTERS)


def test_the_pinned_base_models(tmp_path):
    folder = shutil.copytree(asr.SMOKE, tmp_path / "repo")
    shutil.copy(STORED / "endpoint_config.json", folder)
    again = host.staged("asr_llm", tmp_path / "again", folder)
    stored = (STORED / "endpoint_config.json").read_bytes()
    assert json.loads((again / "endpoint_config.json").read_bytes()) == json.loads(stored)


def test_the_classifiers_graph(logged):
    folder = STORED / "classifier"
    scores = classifier.scores(classifier.start(folder, BACKEND="onnx"), classifier.SENTENCES)
    assert f"{folder}/graph/" in "".join(logged)
    np.testing.assert_allclose(
        scores, classifier.reference(folder, classifier.SENTENCES), atol=1e-4
    )


def test_the_result_cache(tmp_path):
    shutil.copy(STORED / "cache-1.db", tmp_path)
    (tmp_path / "a.txt").write_text("four\nété\n")
    arguments = ("run", STORED.with_name("folders") / "lengths", "a.txt", "--cache", "cache-1.db")
    unset = dict.fromkeys(["DEVICE", "DTYPE"], "")
    done = host.run(sys.executable, bulk.COMMAND, *arguments, cwd=tmp_path, **unset)
    assert done.stdout == "text\tscore\terror\nfour\t8.0\t\nété\t6.0\t\n"
    assert "Loading" not in done.stderr


def test_the_interrupted_run(tmp_path):
    shutil.copy(STORED / "b.csv.resume", tmp_path)
    arguments = ("run", bulk.lists_folder(tmp_path), bulk.numbered(tmp_path / "a.csv", 20))
    resumed = host.run(sys.executable, bulk.COMMAND, *arguments, "--out", "b.csv", cwd=tmp_path)
    assert "Resuming after 8 of 20" in resumed.stderr
    unbroken = host.run(sys.executable, bulk.COMMAND, *arguments, cwd=tmp_path).stdout
    assert (tmp_path / "b.csv").read_text() == unbroken
