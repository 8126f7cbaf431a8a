"""No pickle is left for a handler to load after `stage` or `publish`."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load, load_file, save_file

from endpoint_handlers.project.folders import find_folder
from endpoint_handlers.project.weights import matching
from shared.checkpoints.tensors import Tensors
from support import asr, classifier, gpt, host, whisper
from support.finetunes import save_gpt2, save_openai_whisper
from support.handlers import ROOT
from support.pickles import MakesFolder, pickled_copy
from support.toy import REPO, add_hook, read, swap, toy_weights, write

LONG = pytest.mark.long


def pickles_in(names):
    return matching(names, ["*pytorch_model*", "*.pt", "*.pkl"])


def assert_same_tensors(folder, source):
    converted, expected = Tensors.open(folder), load_file(source / "model.safetensors")
    assert sorted(converted.names) == sorted(expected)
    assert all(converted.take(name).equal(tensor.float()) for name, tensor in expected.items())


def sharded(plain, out):
    save_file({name: torch.ones(1) for name in "abc"}, plain / "model.safetensors")
    return pickled_copy(plain, out, shards=3)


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


@LONG
def test_the_classifiers_graph_is_exported_from_the_converted_weights(tmp_path, logged):
    source = pickled_copy(classifier.tiny(), tmp_path / "pickled")
    out = host.staged(classifier.FOLDER, tmp_path / "out", source)
    assert_same_tensors(out, classifier.tiny())
    assert not pickles_in(read(out))
    classifier.start(out, BACKEND="onnx")
    assert f"{out}/graph/" in "".join(logged)


@LONG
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


@LONG
def test_a_hub_pickle_is_converted_to_the_same_bytes_each_time(cli, hub, toy, toy_pickle):
    hub.push("lab/old", read(toy_pickle))
    assert "ok     hf-serve" in cli("publish", "toy", "--weights", "lab/old").output
    assert "model.safetensors" in hub.repos[REPO].head.files
    assert not pickles_in(hub.repos[REPO].head.files)
    assert "Nothing to publish" in cli("publish", "toy", "--weights", "lab/old").output


def scores_in(hub):
    return load(hub.files(REPO)["model.safetensors"])["scores"].tolist()


def test_a_repos_own_pickle_is_converted_and_again_when_it_changes(cli, hub, toy, toy_pickle):
    hub.push(REPO, read(toy_pickle))
    output = cli("publish", "toy").output
    assert "ok     hf-serve" in output and "smoke weights" not in output
    assert scores_in(hub) == [-3]
    assert read(toy_pickle).items() <= hub.files(REPO).items()
    for options in ([], ["--weights", REPO]):
        assert "Nothing to publish" in cli("publish", "toy", *options).output

    torch.save({"scores": torch.tensor([5.0])}, toy_pickle / "pytorch_model.bin")
    hub.push(REPO, read(toy_pickle))
    for command in (("deploy", "toy", "--yes"), ("publish", "toy", "--weights", REPO)):
        assert "the earlier weights would be loaded" in cli(*command, ok=False).output
    cli("publish", "toy")
    assert scores_in(hub) == [5]

    cli("rollback", "toy", "--to", "original")
    assert hub.files(REPO).keys() == {".gitattributes", *read(toy_pickle)}


def test_pickles_that_an_earlier_publish_wrote_give_way(cli, hub, toy, toy_pickle, no_rehearsal):
    """They are a model, its adapter and a bundled base model."""
    settings = '[weights]\nbase_models = { base = "base_id" }\nconvert_pickles = false'
    swap(toy / "endpoint.toml", "[weights]", settings)
    sharded(toy_pickle.with_name("plain"), toy_pickle / "base")
    shutil.copy(toy_pickle / "pytorch_model.bin", toy_pickle / "adapter_model.bin")
    add_hook(toy, "import shutil\nshutil.copytree(f'{source}/base', out / 'base')\n")
    cli("publish", "toy", "--weights", toy_pickle)
    assert "Nothing to publish" in cli("publish", "toy").output
    before = hub.files(REPO)

    swap(toy / "endpoint.toml", "convert_pickles = false", "")
    cli("publish", "toy")
    after = hub.files(REPO).keys()
    assert not matching(after, ["*.bin*"])
    converted = {"adapter_model.safetensors", "base/model.safetensors.index.json"}
    assert after >= {*converted, "model.safetensors", "base/config.json", "tokenizer.json"}
    assert "Nothing to publish" in cli("publish", "toy").output
    cli("rollback", "toy")
    assert hub.files(REPO) == before


@pytest.mark.parametrize("name", ["ckpt.pt", pytest.param("pytorch_model.bin", marks=LONG)])
def test_a_trainers_checkpoint_in_the_repo_is_converted(cli, hub, tmp_path, no_rehearsal, name):
    model = gpt.reference(vocab_size=32, bos_token_id=0, eos_token_id=0)
    gpt.save_meta(tmp_path / "run")
    gpt.save_nanogpt(tmp_path / "run" / name, gpt.nano_state(model), vocab_size=32)
    hub.push(REPO, read(tmp_path / "run"))
    publish = ("publish", ROOT / "custom_gpt", "--repo", REPO)
    cli(*publish)
    assert read(tmp_path / "run").items() <= hub.files(REPO).items()
    assert {"config.json", "characters.json"} <= hub.files(REPO).keys()
    tensors = load(hub.files(REPO)["model.safetensors"])
    assert tensors["transformer.transformer.wte.weight"].equal(model.transformer.wte.weight)
    assert "Nothing to publish" in cli(*publish).output

    if name == "pytorch_model.bin":
        gpt.save_meta(tmp_path / "run", gpt.CHARACTERS[::-1])
        gpt.save_nanogpt(tmp_path / "run" / name, gpt.nano_state(model), "new", vocab_size=32)
        hub.push(REPO, read(tmp_path / "run"))
        cli(*publish)
        table = json.loads(hub.files(REPO)["characters.json"])["characters"]
        assert list(table) == list(gpt.CHARACTERS[::-1])


@pytest.fixture(scope="module")
def tiny():
    """Fetched before the stand-in Hub is up."""
    return whisper.folder(whisper.TINY)


@LONG
def test_openais_own_format_in_the_repo_is_converted(tiny, cli, hub, tmp_path):
    config = json.loads((tiny / "config.json").read_bytes())
    save_openai_whisper(tmp_path / "tiny.pt", load_file(tiny / "model.safetensors"), config)
    hub.push(REPO, {"tiny.pt": tmp_path / "tiny.pt", "tokenizer.json": tiny / "tokenizer.json"})
    assert "ok     hf-serve" in cli("publish", ROOT / "whisper_vllm", "--repo", REPO).output
    assert {"tiny.pt", "model.safetensors", "config.json"} <= hub.repos[REPO].head.files.keys()


@LONG
def test_a_repos_own_gpt2_stays_a_transformers_model(cli, hub, tmp_path):
    source = pickled_copy(save_gpt2(tmp_path / "plain"), tmp_path / "pickled")
    hub.push(REPO, read(source))
    cli("publish", ROOT / "custom_gpt", "--repo", REPO)
    assert read(source).items() <= hub.files(REPO).items()
    assert_same_tensors(write(tmp_path / "repo", hub.files(REPO)), tmp_path / "plain")


@pytest.mark.parametrize("options", [[], pytest.param(["--weights", REPO], marks=LONG)])
def test_a_base_model_that_is_a_pickle_is_bundled(cli, hub, tmp_path, no_rehearsal, options):
    hub.push("lab/ears", read(asr.write_whisper(tmp_path / "ears")))
    asr.write_language_model(tmp_path / "llm")
    hub.push("lab/llm", read(pickled_copy(tmp_path / "llm", tmp_path / "pickled")))
    hub.push(REPO, read(asr.write_checkpoint(tmp_path / "own", "lab/ears", "lab/llm")))
    cli("publish", ROOT / "asr_llm", "--repo", REPO, *options)
    repo = write(tmp_path / "repo", hub.files(REPO))
    assert_same_tensors(repo / "language_model", tmp_path / "llm")
    assert not (repo / "encoder").exists()
    assert "Nothing to publish" in cli("publish", ROOT / "asr_llm", "--repo", REPO).output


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


def test_a_checkpoint_that_lacks_a_shard_is_not_converted(cli, toy, toy_pickle, tmp_path):
    source = sharded(tmp_path / "plain", tmp_path / "sharded")
    (source / "pytorch_model-00002-of-00003.bin").unlink()
    output = cli("stage", "toy", "--out", "out", "--weights", source, ok=False).output
    assert "00002-of-00003.bin is in pytorch_model.bin.index.json, but missing" in output
