"""ModernBERT on our own layers, against float32 transformers."""

import json

import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from shared import stats
from shared.errors import StartupError
from shared.kernels import torch_fused
from support.classifier import (
    PAIRS,
    SENTENCES,
    changed_copy,
    reference,
    reference_logits,
    scores,
    start,
    tiny,
)
from support.finetunes import adapt
from support.gpu import as_on_a_gpu

BASE = "answerdotai/ModernBERT-base"
# The last is longer than a block of queries, as well as than the window.
INPUTS = [*SENTENCES, *PAIRS, SENTENCES[6] * 6]
BIASES = {f"{part}_bias": True for part in ("norm", "attention", "mlp", "classifier")}


def modernbert(pooling="mean", **changes):
    return tiny("modernbert", classifier_pooling=pooling, **changes)


def assert_logits_match(handler, weights, inputs=INPUTS, atol=1e-4):
    expected = reference_logits(weights, inputs).numpy()
    assert expected.std(0).min() > 0.02, "the texts must differ for this to show anything"
    assert_allclose(scores(handler, inputs, function_to_apply="none"), expected, atol=atol)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
@pytest.mark.parametrize(
    "changes",
    [{}, BIASES | {"classifier_activation": "silu", "num_hidden_layers": 4, "local_attention": 7}],
    ids=["plain", "with every option"],
)
def test_float32_matches_transformers(pooling, changes, logged):
    weights = modernbert(pooling, **changes)
    assert 128 < len(AutoTokenizer.from_pretrained(weights)(INPUTS[-1]).input_ids) < 200
    handler = start(weights, BACKEND="auto")
    assert "packed torch" in logged[-1]
    assert_logits_match(handler, weights)


@pytest.mark.parametrize("local_theta", [20.0, None])
def test_a_config_of_transformers_4_is_read(tmp_path, local_theta):
    weights = modernbert(local_rope_theta=local_theta or 500.0, global_attn_every_n_layers=2)
    old = {"global_rope_theta": 500.0, "local_rope_theta": local_theta}
    folder = changed_copy(weights, tmp_path, global_attn_every_n_layers=2, **old)
    config = json.loads((folder / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_logits_match(start(folder), weights)


SCALED = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_activation": "silu"},
        {"classifier_activation": "gelu_new"},
        {"rope_parameters": {"full_attention": SCALED, "sliding_attention": SCALED}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_config_that_our_layers_lack_goes_to_transformers(tmp_path, changes, logged):
    weights = changed_copy(modernbert(), tmp_path, **changes)
    handler = start(weights)
    assert "transformers on cpu" in logged[-1]
    assert_logits_match(handler, weights, SENTENCES)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_lower_precisions_stay_close(pooling, dtype):
    weights = modernbert(pooling, **BIASES)
    found = scores(start(weights, DTYPE=dtype, RESCORE="0"), INPUTS)
    assert 1e-4 < abs(found - reference(weights, INPUTS)).max() < 0.04


@pytest.mark.parametrize("amx", [False, True])
def test_uncertain_texts_get_float32_even_where_bfloat16_is_native(amx, monkeypatch, logged):
    monkeypatch.setattr("shared.runtime.device.has_native_bfloat16", lambda: True)
    monkeypatch.setattr("advert_classifier.engine.has_amx", lambda: amx)
    monkeypatch.setattr("advert_classifier.engine.CALIBRATED_MARGIN", 0)  # a score of 0.5
    weights = modernbert(hidden_size=128, num_labels=5)
    found, expected = scores(start(weights, DTYPE="auto"), INPUTS), reference(weights, INPUTS)
    assert "int8, and float32 for uncertain texts" in logged[-1]
    errors, best = abs(found - expected).max(-1), expected.max(-1)
    assert errors[best < 0.45].max() < 1e-4 < errors[best > 0.55].max() < 0.04


def test_a_text_past_the_models_limit_is_scored_in_windows():
    tokenizer, text = AutoTokenizer.from_pretrained(modernbert()), " Python and SQL." * 40
    assert 100 < len(tokenizer(text).input_ids) < 200
    found = scores(start(modernbert()), [text * 2])
    assert_allclose(found, reference(modernbert(), [text]), atol=1e-4)


@pytest.mark.parametrize(
    ("pooling", "dtype", "tolerance"),
    [("mean", "float32", 1e-4), ("cls", "float32", 1e-4), ("mean", "float16", 0.01)],
    ids=["mean", "cls", "with FlashAttention"],
)
def test_the_shapes_that_a_gpu_captures_match_on_a_cpu(pooling, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("advert_classifier.captured.GPU_TOKENS", 256)
    monkeypatch.setattr(torch_fused, "is_ampere", lambda device: True)
    inputs = [*INPUTS, *(f"sql {n} " * (n % 9 + 1) for n in range(40))]
    with as_on_a_gpu() as steps:
        handler = start(modernbert(pooling), DTYPE=dtype)
        found, again = scores(handler, inputs), scores(handler, inputs[::-1])
        assert steps and not stats.fallbacks
    expected = reference(modernbert(pooling), inputs)
    assert_allclose(found, expected, atol=tolerance)
    assert_allclose(again[::-1], expected, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("pooling", ["cls", "mean"])
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_on_a_gpu(pooling, dtype):
    handler = start(modernbert(pooling), DEVICE="cuda", DTYPE=dtype)
    assert_allclose(scores(handler, INPUTS), reference(modernbert(pooling), INPUTS), atol=0.01)


def test_onnx_runtime_is_refused_without_optimums_graph():
    with pytest.raises(StartupError, match=r"no model\.onnx, and this modernbert needs Optimum's"):
        start(modernbert(), BACKEND="onnx")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("added_tokens", "settings"),
    [
        (0, {"target_modules": "all-linear", "use_dora": True}),
        (0, {"target_modules": ["Wqkv", "Wo"], "modules_to_save": ["head"]}),
        (2, {"target_modules": ["Wi", "tok_embeddings"]}),
    ],
    ids=["every layer", "a trained head", "added tokens"],
)
def test_an_adapter_on_the_pretrained_model_matches_peft(tmp_path, added_tokens, settings, logged):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tokenizer = AutoTokenizer.from_pretrained(modernbert())
    for part in (tokenizer, AutoModelForMaskedLM.from_pretrained(modernbert())):
        part.save_pretrained(base)
    model = AutoModelForSequenceClassification.from_pretrained(base)
    if added_tokens:
        assert tokenizer.add_tokens(["of welding", "free fruit"]) == added_tokens
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.save_pretrained(adapter)
    adapted = adapt(model, adapter, task_type="SEQ_CLS", **settings)
    expected = adapted(**tokenizer(SENTENCES, padding=True, return_tensors="pt")).logits
    handler = start(adapter)
    assert "packed torch" in logged[-1]
    assert_allclose(scores(handler, SENTENCES, function_to_apply="none"), expected, atol=1e-4)


@pytest.mark.long
def test_modernbert_base_matches_transformers(tmp_path):
    torch.manual_seed(0)  # of the last layer, which the pretrained model lacks
    for kind in (AutoModelForSequenceClassification, AutoTokenizer):
        kind.from_pretrained(BASE).save_pretrained(tmp_path)
    inputs = [*INPUTS, " ".join(SENTENCES) * 4]
    assert_logits_match(start(tmp_path), tmp_path, inputs, atol=1e-3)
    assert_allclose(
        scores(start(tmp_path, DTYPE="auto"), inputs), reference(tmp_path, inputs), atol=0.04
    )
