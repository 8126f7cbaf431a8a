"""No pickle that `stage` or `publish` is given reaches the repo."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file

from endpoint_handlers.project.folders import find_folder
from endpoint_handlers.project.weights import matching
from shared.checkpoint import Tensors
from support import asr, classifier, gpt, host, whisper
from support.handlers import ROOT
from support.pickles import MakesFolder, pickled_copy
from support.toy import REPO, read, swap, toy_weights, write


def pickles_in(names):
    return matching(names, ["*pytorch_model*", "*.pt", "*.pkl"])


def assert_same_tensors(folder, source):
    converted, expected = Tensors.open(folder), load_file(source / "model.safetensors")
    assert sorted(converted.names) == sorted(expected)
    assert all(converted.take(name).equal(tensor.float()) for name, tensor in expected.items())


@pytest.fixture
def toy_pickle(tmp_path):
    return pickled_copy(write(tmp_path / "plain", toy_weights()), tmp_path / "pickled")


@pytest.mark.parametrize(("model", "shards"), [("whisper_fr", 1), ("whisper_vllm", 3)])
def test_whisper_is_converted_whole_or_in_shards(tmp_path, model, shards):
    whisper.random_checkpoint(tmp_path / "plain", torch.float16)
    source = pickled_copy(tmp_path / "plain", tmp_path / "pickled", shards)
    before = read(source)
    out = host.staged(model, tmp_path / "out", source)
    assert_same_tensors(out, tmp_path / "plain")
    assert len(list(out.glob("*.safetensors"))) == shards
    assert not pickles_in(read(out))
    assert read(source) == before


@pytest.mark.long
def test_the_classifiers_graph_is_exported_from_the_converted_weights(tmp_path, logged):
    source = pickled_copy(classifier.tiny(), tmp_path / "pickled")
    out = host.staged(classifier.FOLDER, tmp_path / "out", source)
    assert_same_tensors(out, classifier.tiny())
    assert not pickles_in(read(out))
    classifier.start(out, BACKEND="onnx")
    assert f"{out}/graph/" in "".join(logged)


@pytest.mark.long
def test_asr_llm_converts_its_projector_and_the_base_models_that_it_copies(tmp_path):
    source = pickled_copy(asr.SMOKE, tmp_path / "pickled")
    asr.write_language_model(tmp_path / "llm")
    base = pickled_copy(tmp_path / "llm", tmp_path / "pickled-llm", shards=2)
    asr.edit_json(source / "config.json", text_model_id=str(base))
    out = host.staged("asr_llm", tmp_path / "out", source)
    assert_same_tensors(out, asr.SMOKE)
    assert_same_tensors(out / "language_model", tmp_path / "llm")
    assert not pickles_in(read(out))


def test_custom_gpt_converts_a_pickle_from_the_hub(cli, hub, tmp_path, no_rehearsal):
    (tmp_path / "run").mkdir()
    gpt.save_nanogpt(tmp_path / "run/ckpt.pt", gpt.nano_state(gpt.reference()))
    gpt.save_tokenizer(tmp_path / "run")
    hub.push("lab/nano", read(tmp_path / "run"))
    folder = find_folder(str(ROOT / "custom_gpt")).path
    cli("publish", folder, "--repo", REPO, "--weights", "lab/nano")
    assert "model.safetensors" in hub.repos[REPO].head.files
    assert not pickles_in(hub.repos[REPO].head.files)


@pytest.mark.long
def test_a_hub_pickle_is_converted_to_the_same_bytes_each_time(cli, hub, toy, toy_pickle):
    hub.push("lab/old", read(toy_pickle))
    assert "ok     hf-serve" in cli("publish", "toy", "--weights", "lab/old").output
    assert "model.safetensors" in hub.repos[REPO].head.files
    assert not pickles_in(hub.repos[REPO].head.files)
    assert "Nothing to publish" in cli("publish", "toy", "--weights", "lab/old").output


def test_a_repo_keeps_its_own_pickle_unless_it_is_named(cli, hub, toy, toy_pickle, no_rehearsal):
    hub.push(REPO, read(toy_pickle))
    cli("publish", "toy")
    assert "model.safetensors" not in hub.repos[REPO].head.files
    cli("publish", "toy", "--weights", REPO)
    assert {"model.safetensors", "pytorch_model.bin"} <= hub.repos[REPO].head.files.keys()


def test_tied_and_strided_tensors_keep_their_values_and_types(cli, toy, toy_pickle, tmp_path):
    matrix = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    saved = {"a": matrix, "tied": matrix, "strided": matrix.t(), "steps": torch.tensor(7)}
    torch.save(saved, toy_pickle / "pytorch_model.bin")
    cli("stage", "toy", "--out", "out", "--weights", toy_pickle)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), saved, rtol=0, atol=0)
    record = json.loads((tmp_path / "out/endpoint-handlers.json").read_bytes())
    assert "model.safetensors" in record["weight_files"]


def test_a_pickle_that_would_run_code_stops_staging(cli, toy, toy_pickle, tmp_path):
    (toy_pickle / "pytorch_model.bin").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran"), 2))
    output = cli("stage", "toy", "--out", "out", "--weights", toy_pickle, ok=False).output
    assert "pytorch_model.bin would run code" in output
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "out").exists()


def test_a_folder_that_does_not_ask_keeps_its_pickle_and_is_told(cli, toy, toy_pickle, tmp_path):
    swap(toy / "endpoint.toml", "convert_pickles = true", "")
    assert "stays a pickle" in cli("stage", "toy", "--out", "out", "--weights", toy_pickle).output
    assert pickles_in(read(tmp_path / "out")) == ["pytorch_model.bin"]
