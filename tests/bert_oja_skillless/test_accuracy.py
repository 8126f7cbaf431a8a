"""Every back end and precision against float32 transformers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from shared import stats
from shared.runtime.device import Runtime
from shared.settings import Settings
from support.classifier import (
    KNOWN,
    MINILM,
    PAIRS,
    SENTENCES,
    SST2,
    reference,
    reference_logits,
    scores,
    start,
    tiny,
)
from support.gpu import as_on_a_gpu

INPUTS = [*SENTENCES, *PAIRS]
ADVERT_LINES = [
    f"{opening} {subject}"
    for opening in ("You will handle", "Experience with", "Responsible for", "No need for")
    for subject in ("night shifts", "SQL and reporting", "difficult customers", "the budget", "it")
]


@pytest.mark.parametrize("backend", ["torch", "onnx"])
@pytest.mark.parametrize("kind", KNOWN)
def test_float32_matches_transformers_alone_and_in_a_batch(kind, backend, logged):
    handler = start(tiny(kind), BACKEND=backend)
    assert {"torch": "packed torch", "onnx": "ONNX Runtime on"}[backend] in logged[-1]
    expected = reference_logits(tiny(kind), INPUTS).numpy()
    assert expected.std(0).min() > 0.02, "the texts must differ for this to show anything"
    together = scores(handler, INPUTS, function_to_apply="none")
    assert_allclose(together, expected, atol=1e-4)
    alone = [scores(handler, item, function_to_apply="none")[0] for item in INPUTS]
    assert_allclose(alone, together, atol=2e-5)


@pytest.mark.parametrize("backend", ["torch", "onnx"])
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_max_length_reaches_the_last_position(kind, backend):
    handler = start(tiny(kind), BACKEND=backend)
    long = SENTENCES[6] * 10
    inputs = [*INPUTS, long, {"text": long[:300], "text_pair": long}]
    for length in (24, 200):
        expected = reference(tiny(kind), inputs, length)
        assert_allclose(scores(handler, inputs, max_length=length), expected, atol=1e-4)
    with pytest.raises(ValueError, match="max_length must be a whole number between 5 and 200"):
        scores(handler, INPUTS, max_length=201)


@pytest.mark.parametrize(
    ("kind", "changes"), [("electra", {}), ("gpt2", {}), ("bert", {"hidden_act": "relu"})]
)
def test_other_architectures_run_through_transformers(kind, changes, logged):
    weights = tiny(kind, **changes)
    handler = start(weights, BACKEND="auto", DTYPE="auto")
    assert "transformers on cpu, float32" in logged[-1]
    inputs = [item for item in INPUTS if item]
    assert_allclose(scores(handler, inputs), reference(weights, inputs), atol=1e-4)
    assert scores(handler, "").sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_lower_precisions_stay_close(kind, dtype):
    got = scores(start(tiny(kind), DTYPE=dtype), INPUTS)
    assert_allclose(got, reference(tiny(kind), INPUTS), atol=0.02)


@pytest.mark.parametrize("kind", KNOWN)
def test_the_shapes_that_a_gpu_captures_match_on_a_cpu(kind, monkeypatch):
    monkeypatch.setattr("advert_classifier.captured.GPU_TOKENS", 1024)
    inputs = [*INPUTS, *(f"sql {n} " * (n % 9 + 1) for n in range(150))]
    with as_on_a_gpu() as steps:
        handler = start(tiny(kind))
        found, again = scores(handler, inputs), scores(handler, inputs[::-1])
        assert steps and not stats.fallbacks
    expected = reference(tiny(kind), inputs)
    assert_allclose(found, expected, atol=1e-4)
    assert_allclose(again[::-1], expected, atol=1e-4)


def test_without_fused_attention_a_gpu_runs_no_graph_and_still_matches(monkeypatch):
    monkeypatch.setattr("advert_classifier.captured.GPU_TOKENS", 1024)
    monkeypatch.setattr("shared.kernels.torch_fused.packed_attention", lambda *given: given[1] * 2)
    with as_on_a_gpu() as steps:
        found = scores(start(tiny()), INPUTS)
        assert not steps and stats.fallbacks == {"packed_attention"}
    assert_allclose(found, reference(tiny(), INPUTS), atol=1e-4)


@pytest.mark.parametrize("when", ["at start-up", "on a request"])
def test_a_model_that_overflows_float16_goes_on_in_float32(tmp_path, monkeypatch, when):
    weights = shutil.copytree(tiny(), tmp_path / "loud")
    state, layer = load_file(weights / "model.safetensors"), "bert.encoder.layer.0"
    state[f"{layer}.intermediate.dense.bias"][0] = 1000
    state[f"{layer}.output.dense.weight"][0, 0] = 1000
    save_file(state, weights / "model.safetensors", {"format": "pt"})
    half = Runtime(torch.device("cpu"), torch.float16, False, 1, Settings())
    monkeypatch.setattr("advert_classifier.captured.GPU_TOKENS", 256)
    monkeypatch.setattr("advert_classifier.engine.choose_runtime", lambda *_, **__: half)
    monkeypatch.setattr("advert_classifier.engine._NARROW_WIDTH", 0)
    if when == "on a request":
        monkeypatch.setattr("advert_classifier.engine.Classifier._passes_probes", lambda _: True)
    with as_on_a_gpu():
        handler = start(weights, BACKEND="torch")
        assert bool(stats.fallbacks) == (when == "at start-up")
        found = scores(handler, INPUTS)
        assert stats.fallbacks == {"float16"}
    assert_allclose(found, reference(weights, INPUTS), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch", "onnx"])
@pytest.mark.parametrize("kind", KNOWN)
def test_on_a_gpu(kind, backend):
    handler = start(tiny(kind), DEVICE="cuda", DTYPE="auto", BACKEND=backend)
    assert_allclose(scores(handler, INPUTS), reference(tiny(kind), INPUTS), atol=0.01)


def test_a_real_model_at_default_precision():
    got = scores(start(SST2, DTYPE="auto"), ADVERT_LINES)
    assert_allclose(got, reference(SST2, ADVERT_LINES), atol=0.06)


def test_two_passes_make_uncertain_texts_exact():
    handler = start(SST2, DTYPE="int8")
    expected = reference(SST2, ADVERT_LINES)
    errors = np.abs(scores(handler, ADVERT_LINES) - expected).max(-1)
    near = expected.max(-1) < 0.85
    assert near.any() and errors[near].max() < 1e-4
    assert 1e-4 < errors.max() < 0.04, "the others come from the 8-bit pass"
    raw = scores(handler, ADVERT_LINES, function_to_apply="none")
    assert_allclose(raw, reference_logits(SST2, ADVERT_LINES), atol=1e-3)


def test_with_amx_only_a_small_batch_takes_the_8_bit_pass(monkeypatch):
    monkeypatch.setattr("shared.runtime.device.has_native_bfloat16", lambda: True)
    for module in ("advert_classifier.engine", "shared.kernels.linear"):
        monkeypatch.setattr(f"{module}.has_amx", lambda: True)
    automatic, halved = start(SST2, DTYPE="auto"), start(SST2, DTYPE="bfloat16")
    many = [f"{line}, {hours} hours a week" for line in ADVERT_LINES for hours in (20, 40)]
    found = scores(automatic, many)
    assert np.array_equal(found, scores(halved, many))
    assert_allclose(found, reference(SST2, many), atol=0.06)
    few = ["A wonderful team", "A dull and tiring job", "Good pay for hard work", "Not bad at all"]
    found = scores(automatic, few)
    assert not np.array_equal(found, scores(halved, few))
    assert_allclose(found, reference(SST2, few), atol=0.06)


@pytest.mark.parametrize("backend", ["torch", "onnx"])
def test_a_real_bert_with_pairs_and_one_label(backend):
    question = "Which programming languages are needed?"
    pairs = [{"text": question, "text_pair": text} for text in SENTENCES[:3]]
    pairs.append({"text": question, "text_pair": "The programming languages needed are C and Go."})
    got = scores(start(MINILM, BACKEND=backend), pairs)
    assert_allclose(got, torch.sigmoid(reference_logits(MINILM, pairs)), atol=1e-4)
    assert got[1] < 0.1 < 0.9 < got[3]


def test_many_batches_and_threads_keep_each_text_in_its_place():
    handler = start(tiny())
    texts = [f"{'sql ' * (number % 23)}{number}" for number in range(240)]
    expected = reference(tiny(), texts)
    assert_allclose(scores(handler, texts), expected, atol=1e-4)
    short = reference(tiny(), texts[1::2], 8)

    def ask(index):
        return scores(handler, texts[index], max_length=8 if index % 2 else 128)[0]

    with ThreadPoolExecutor(16) as pool:
        got = np.array(list(pool.map(ask, range(len(texts)))))
    assert_allclose(got[::2], expected[::2], atol=1e-4)
    assert_allclose(got[1::2], short, atol=1e-4)
