"""The classifier's ONNX Runtime back end in the container's versions, and Optimum's graphs."""

import json

import pytest
from numpy.testing import assert_allclose

from support import host
from support.classifier import FOLDER, PAIRS, SENTENCES, changed_copy, reference, tiny

pytestmark = pytest.mark.host

INPUTS = [*SENTENCES, *PAIRS]
_EXPORT = """
import sys
from optimum.exporters.onnx import main_export

for source, out in zip(sys.argv[1::2], sys.argv[2::2]):
    main_export(source, out, task="text-classification", do_validation=False)
"""
_SCORE = """
import json, sys
from handler import EndpointHandler

replies = [EndpointHandler(path)({"inputs": json.loads(sys.argv[1])}) for path in sys.argv[2:]]
print(json.dumps([[[entry["score"] for entry in row] for row in reply] for reply in replies]))
"""


def as_transformers_4_saves_it(kind, parent):
    folder = changed_copy(tiny(kind), parent)
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_text()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    file.write_text(json.dumps(settings))
    return folder


def test_the_staged_graph_answers_the_smoke_test(host_repo):
    repo = host_repo(FOLDER)
    done = host.run(host.host_python(FOLDER), "handler.py", cwd=repo, BACKEND="onnx")
    assert str(repo / "graph") in done.stderr and "WARNING" not in done.stderr
    assert_allclose([row[1]["score"] for row in json.loads(done.stdout)], [1, 0], atol=0.01)


def test_modernbert_keeps_the_config_that_transformers_5_saved(tmp_path):
    weights = tiny(
        "modernbert", classifier_pooling="mean", global_attn_every_n_layers=2, num_hidden_layers=3
    )
    repo = host.staged(FOLDER, tmp_path / "repo", weights)
    done = host.run(host.host_python(FOLDER), "-c", _SCORE, json.dumps(INPUTS), repo, cwd=repo)
    assert "packed torch" in done.stderr
    assert_allclose(json.loads(done.stdout)[0], reference(weights, INPUTS), atol=1e-4)


@pytest.mark.long  # it installs Optimum
def test_optimums_graphs_and_our_own_match_transformers(host_repo, tmp_path):
    kinds = ("bert", "electra", "xlm-roberta")
    bert, electra, roberta = (as_transformers_4_saves_it(kind, tmp_path / kind) for kind in kinds)
    alone = tmp_path / "graph-only"
    optimum = host.overlay("optimum-onnx[onnxruntime]==0.1.0\n") / "bin/python"
    host.run(optimum, "-c", _EXPORT, bert, alone, electra, electra / "onnx", cwd=tmp_path)
    (bert / "model.onnx").write_bytes((alone / "model.onnx").read_bytes())

    done = host.run(
        host.host_python(FOLDER),
        *("-c", _SCORE, json.dumps(INPUTS), bert, electra, roberta, alone),
        cwd=host_repo(FOLDER),
        BACKEND="onnx",
        GRAPH_CACHE=str(tmp_path / "cache"),
    )
    for graph in (bert / "model.onnx", electra / "onnx/model.onnx", alone / "model.onnx"):
        assert f"float32, {graph}" in done.stderr
    for kind, got in zip((*kinds, "bert"), json.loads(done.stdout), strict=True):
        assert_allclose(got, reference(tiny(kind), INPUTS), atol=1e-4)
