"""Checkpoints, graphs and the choice of a back end."""

import shutil
import sys
import time

import pytest
import torch
from advert_classifier import packed, session
from advert_classifier.stage import add_graph
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from shared.errors import StartupError
from support.classifier import PAIRS, SENTENCES, changed_copy, reference, scores, start, tiny

INPUTS = [*SENTENCES[:4], PAIRS[0]]


@pytest.fixture
def repo(tmp_path):
    return changed_copy(tiny(), tmp_path)


def assert_answers_as(handler, weights):
    assert_allclose(scores(handler, INPUTS), reference(weights, INPUTS), atol=1e-4)


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def rewrite(repo, change):
    file = repo / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


def unrecord(repo, place="model.onnx"):
    """Leave a graph with no record of its weights, where Optimum would put one."""
    add_graph(repo)
    (repo / place).parent.mkdir(exist_ok=True)
    (repo / "graph/weights.bin").rename((repo / place).with_name("weights.bin"))
    (repo / "graph/classifier.graph").rename(repo / place)
    shutil.rmtree(repo / "graph")


def test_a_staged_graph_is_reproducible_and_used(repo, logged):
    add_graph(repo)
    staged = contents(repo)
    add_graph(repo)
    assert not any("onnx" in name for name in staged)
    assert_answers_as(start(repo, BACKEND="onnx"), tiny())
    assert str(repo / "graph") in logged[-1] and contents(repo) == staged


def test_a_staged_graph_loads_from_a_hub_snapshot_of_links(repo, tmp_path, logged):
    add_graph(repo)
    snapshot = tmp_path / "snapshots" / "main"
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate(contents(repo)):
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to((repo / name).rename(tmp_path / "blobs" / str(number)))
    assert_answers_as(start(snapshot, BACKEND="onnx"), tiny())
    assert str(snapshot / "graph") in logged[-1]


def test_with_no_graph_one_is_exported_once_outside_the_repo(repo, tmp_path, logged):
    before, cache = contents(repo), tmp_path / "new" / "cache"
    for _ in range(2):
        assert_answers_as(start(repo, BACKEND="onnx", GRAPH_CACHE=str(cache)), tiny())
    assert sum("Exporting" in line for line in logged) == 1
    assert str(cache) in logged[-1] and contents(repo) == before
    next(cache.glob("*/weights.bin")).write_bytes(b"cut short")
    assert_answers_as(start(repo, BACKEND="onnx", GRAPH_CACHE=str(cache)), tiny())


def test_a_stale_graph_is_not_used_however_slight_the_change(repo, logged):
    add_graph(repo)
    rewrite(repo, lambda tensors: tensors | {"classifier.bias": tensors["classifier.bias"] + 1e-6})
    start(repo, BACKEND="onnx")
    assert "exported from other weights" in "".join(logged) and str(repo) not in logged[-1]


@pytest.mark.parametrize("place", ["model.onnx", "onnx/model_optimized.onnx"])
def test_an_unrecorded_graph_is_used_only_if_it_agrees(repo, place, logged):
    unrecord(repo, place)
    assert_answers_as(start(repo, BACKEND="onnx"), tiny())
    assert str(repo / place) in logged[-1]
    shutil.copy(tiny(seed=1) / "model.safetensors", repo)
    assert_answers_as(start(repo, BACKEND="onnx"), tiny(seed=1))
    assert "disagrees with the weights" in "".join(logged)


def test_a_graph_with_no_weights_runs_as_it_is(repo):
    unrecord(repo)
    (repo / "model.safetensors").unlink()
    assert_answers_as(start(repo, BACKEND="auto", DTYPE="auto"), tiny())
    with pytest.raises(StartupError, match=r"model\.safetensors is missing"):
        start(repo, BACKEND="torch")


@pytest.mark.parametrize(
    ("slow", "winner"),
    [(packed.PackedModel, "ONNX Runtime"), (session.GraphModel, "packed torch")],
)
def test_auto_takes_the_quicker_in_float32(slow, winner, monkeypatch, logged):
    run, clock, delay = slow.__call__, time.perf_counter, []
    monkeypatch.setattr(slow, "__call__", lambda *given: delay.append(100) or run(*given))
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(delay))
    assert_answers_as(start(tiny(), BACKEND="auto"), tiny())
    assert f"with {winner}" in logged[-1] and "a batch took" in logged[-1]


def test_auto_takes_torch_at_default_precision_on_a_cpu(logged):
    start(tiny(), BACKEND="auto", DTYPE="auto")
    assert "packed torch" in logged[-1] and "outruns" in logged[-1]


def test_when_onnx_runtime_fails_auto_warns_and_onnx_stops(monkeypatch, logged):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert_answers_as(start(tiny(), BACKEND="auto"), tiny())
    assert any(line.startswith("WARNING Falling back to torch") for line in logged)
    with pytest.raises(StartupError, match=r"BACKEND=onnx.*onnxruntime cannot be imported"):
        start(tiny(), BACKEND="onnx")


@pytest.mark.parametrize(
    ("kind", "environment", "message"),
    [
        ("bert", {"BACKEND": "tensorrt"}, "BACKEND must be one of auto, torch, onnx"),
        ("bert", {"BACKEND": "onnx", "DTYPE": "int8"}, "runs in float32, but DTYPE is int8"),
        ("electra", {"BACKEND": "onnx"}, "no model.onnx"),
        ("bert", {"MAX_TEXTS": "many"}, "MAX_TEXTS"),
    ],
)
def test_impossible_settings_stop_start_up(kind, environment, message):
    with pytest.raises(StartupError, match=message):
        start(tiny(kind), **environment)


def test_old_tensor_names_and_leftover_heads_load(repo):
    def as_of_old(tensors):
        old = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for name, tensor in tensors.items()
        }
        unused = ("bert.embeddings.position_ids", "cls.predictions.bias")
        return old | {name: torch.arange(4) for name in unused}

    rewrite(repo, as_of_old)
    assert_answers_as(start(repo), tiny())


@pytest.mark.parametrize(
    ("kind", "backend"), [("bert", "torch"), ("roberta", "onnx"), ("electra", "auto")]
)
def test_a_model_with_no_head_is_refused(kind, backend, tmp_path):
    repo = changed_copy(tiny(kind), tmp_path)
    rewrite(repo, lambda tensors: {n: t for n, t in tensors.items() if "classifier" not in n})
    with pytest.raises(StartupError, match="lacks the tensor classifier"):
        start(repo, BACKEND=backend)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 1}, r"does not use: bert\.encoder\.layer\.1"),
        ({"num_hidden_layers": 3}, r"lacks the tensor bert\.encoder\.layer\.2"),
        ({"id2label": {"0": "a", "1": "b"}, "label2id": None}, r"classifier\.weight has shape"),
        ({"num_attention_heads": 5}, r"config\.json"),
        ({"vocab_size": 10}, "the tokenizer has"),
        ({"model_type": "unheard-of"}, r"config\.json"),
    ],
)
def test_a_mismatched_config_is_refused(config, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        start(changed_copy(tiny(), tmp_path, **config))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_broken_or_missing_file_is_named(repo, name):
    (repo / name).write_bytes((repo / name).read_bytes()[:200])
    with pytest.raises(StartupError, match=name):
        start(repo)
    for file in repo.glob(f"{name.split('.')[0]}*"):
        file.unlink()
    with pytest.raises(StartupError, match=name):
        start(repo)


def test_weights_that_give_nan_are_refused(repo):
    rewrite(repo, lambda tensors: tensors | {"classifier.bias": torch.full((3,), torch.nan)})
    with pytest.raises(StartupError, match="NaN"):
        start(repo)
