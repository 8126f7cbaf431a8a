"""The model against tiny-audio's recorded outputs, and its parts against transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from bench import logits
from bench.asr_llm_accuracy import divergence
from shared.runtime.work import run_to_end
from support import asr

CHECKPOINTS = Path(__file__).with_name("checkpoints")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILY = {
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "smollm3": ("smollm3", {}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}
ROWS = torch.randint(256, (3, 40), generator=torch.Generator().manual_seed(0))
TEXT = (
    "The ferry left the harbour a little after six, when the fog had lifted from the water and the "
    "gulls had begun to follow the fishing boats. Most of the passengers stayed below with their "
    "coffee, but an old man stood at the rail and watched the town grow smaller. He had been there "
    "for forty years, and he did not expect to see it again. His daughter had found him a room "
    "near her house on the mainland, with a window that looked over a school playground. She said "
    "that the noise would do him good, and he had not argued with her. By noon the island was only "
    "a grey line, and he went inside to look for something to eat."
)


@pytest.fixture(scope="module")
def smollm2():
    """Rows of real text, and transformers' float32 logits from the 32nd token on."""
    rows = torch.tensor(transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode(TEXT)[:128])
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    with torch.inference_mode():
        return rows.view(2, -1).tolist(), model(rows.view(2, -1)).logits[:, 31:]


def served_logits(model, rows, prompt_tokens, **pool):
    return logits.served_logits(model.language_model.decoder, rows, prompt_tokens, **pool)


# Every clip's prompt is always checked. Decoding it in float32 is the slow part.
decoded_clips = pytest.mark.parametrize("decoded", [1, pytest.param(6, marks=pytest.mark.long)])


def assert_as_recorded(model, file, decoded):
    from speech_llm.options import ASROptions

    for number, expected in enumerate(json.loads(file.read_bytes())):
        prompt = asr.audio_prompt(model, expected["clip"])
        found = list(prompt.before), len(prompt.frames), list(prompt.after)
        assert found == (expected["ids_before"], expected["frames"], expected["ids_after"])
        assert len(prompt.frames) <= model._most_frames(len(asr.clip(expected["clip"])))
        edges = torch.tensor([expected["first_frame"], expected["last_frame"]])
        torch.testing.assert_close(prompt.frames[[0, -1], :8], edges, atol=1e-3, rtol=0)
        if number >= decoded:
            continue
        top = asr.first_logits(model, prompt).softmax(-1)[expected["top_ids"]]
        assert top.tolist() == pytest.approx(expected["top_probabilities"], abs=1e-3)
        if expected["smallest_margin"] >= 0.01:
            tokens = model.generate(asr.clip(expected["clip"]), ASROptions(max_new_tokens=12))
            assert tokens == [t for t in expected["tokens"] if t not in model.tokenizer.stops]


@decoded_clips
def test_the_mlp_layout_and_smollm2_match_in_float32(smollm2, decoded):
    model = asr.load(asr.SMOKE)
    assert_as_recorded(model, CHECKPOINTS / "smoke-expected.json", decoded)
    rows, expected = smollm2
    found = served_logits(model, [row[:40] for row in rows], 32)
    torch.testing.assert_close(found, expected[:, :9], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["swiglu-whisper", "swiglu-wav2vec2"])
@decoded_clips
def test_the_swiglu_layout_matches_in_float32(name, decoded):
    assert_as_recorded(asr.load(CHECKPOINTS / name), CHECKPOINTS / name / "expected.json", decoded)


def test_the_default_precision_stays_close_on_real_text(smoke, smollm2):
    rows, expected = smollm2
    model = smoke.pipeline.engine.model
    assert "8-bit kernels" in model.language_model.description
    assert divergence(served_logits(model, rows, 32), expected) < 0.01


def family_member(name, tmp_path, encoder):
    kind, changes = FAMILY[name]
    reference = asr.write_language_model(tmp_path / "base", kind, **changes)
    folder = asr.write_checkpoint(tmp_path / "repo", encoder, tmp_path / "base")
    return folder, reference(ROWS).logits[:, 29:, : asr.AUDIO_ID]


@pytest.mark.parametrize("name", FAMILY)
def test_the_llama_family_matches_on_every_cpu_path(name, tmp_path, encoder):
    folder, expected = family_member(name, tmp_path, encoder)
    model = asr.load(folder)
    assert model.language_model.description == "torch in float32"
    torch.testing.assert_close(served_logits(model, ROWS.tolist(), 30), expected, atol=1e-3, rtol=0)
    for dtype in ("auto", "int8", "bfloat16", "float16"):
        found = served_logits(asr.load(folder, dtype), ROWS.tolist(), 30)
        assert divergence(found, expected) < 0.01, dtype


def test_bfloat16_attends_to_a_long_prompt_in_blocks(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr("shared.kernels.reference.QUERY_BLOCK", 8)
    folder, expected = family_member("qwen3", tmp_path, encoder)
    found = served_logits(asr.load(folder, "bfloat16"), ROWS.tolist(), 30)
    assert divergence(found, expected) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILY)
def test_the_llama_family_matches_on_a_gpu(name, tmp_path, encoder):
    folder, expected = family_member(name, tmp_path, encoder)
    found = served_logits(asr.load(folder, "auto", "cuda"), ROWS.tolist(), 30)
    assert divergence(found, expected) < 0.01


def test_a_config_in_transformers_4s_form_gives_the_same_logits(tmp_path, encoder):
    folder, expected = family_member("llama3", tmp_path, encoder)
    scaling = {name: value for name, value in LLAMA3_ROPE.items() if name != "rope_theta"}
    old = {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": scaling}
    asr.edit_json(tmp_path / "base" / "config.json", **old)
    found = served_logits(asr.load(folder), ROWS.tolist(), 30)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_the_glm_encoder_matches_transformers(tmp_path, language_model):
    sizes = {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_size": asr.ENCODER_WIDTH, "num_key_value_heads": 2, "initializer_range": 0.2}
    text = sizes | {"vocab_size": 8, "eos_token_id": 0}
    config = transformers.GlmAsrConfig(audio_config=sizes, text_config=text)
    glm = transformers.GlmAsrForConditionalGeneration(config).eval().requires_grad_(False)
    glm.save_pretrained(tmp_path / "glm")
    model = asr.load(asr.write_checkpoint(tmp_path / "repo", tmp_path / "glm", language_model[0]))
    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    features = extractor(asr.clip(), sampling_rate=16_000, return_tensors="pt").input_features
    expected = glm.model.audio_tower(features).last_hidden_state[0]
    torch.testing.assert_close(
        run_to_end(model.encoder([asr.clip()]))[0], expected, atol=1e-3, rtol=0
    )
    assert len(model.encode([asr.clip()])[0]) == 41


@pytest.mark.parametrize(("samples", "frames"), [(960, 0), (961, 1), (480_000, 375)])
def test_the_mlp_layout_keeps_only_real_frames(small, samples, frames):
    model = small.pipeline.engine.model
    assert model.encode([torch.zeros(samples).numpy()])[0].shape == (frames, asr.WIDTH)
