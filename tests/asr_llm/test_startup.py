"""Checkpoints as people have them: sound, tuned, broken, and staged."""

import copy
import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from shared.errors import StartupError
from shared.options import Parameters
from support import asr
from support.handlers import make_handler

ROW = [list(range(40, 60))]
ONE = torch.ones(1)


def assert_refused(folder, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        make_handler("asr_llm", folder, DEVICE="cpu", DTYPE="float32")


def prompt_text(model, instruction=""):
    parts = model.tokenizer.around_audio(instruction)
    return "#".join(model.tokenizer._tokenizer.decode(ids) for ids in parts)


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        (
            "mlp",
            {"projector.linear_1.weight": torch.ones(48, 64)},
            "linear_1.weight has shape [48, 64]",
        ),
        ("mlp", {"projector.norm.weight": None}, "lacks the tensor projector.norm.weight"),
        ("swiglu", {"projector.proj.w2.weight": None}, "lacks the tensor projector.proj.w2.weight"),
        ("mlp", {"projector.linear_1.bias": ONE}, "mlp with biases"),
        ("mlp", {"projector.router.weight": ONE}, "moe"),
        ("mlp", {"projector.qformer.layer.0.weight": ONE}, "qformer kind"),
        ("mlp", {"projector.novel.weight": ONE}, "novel.weight"),
        (
            "swiglu",
            {"projector.ln_pre.weight": None, "projector.ln_post.weight": None},
            "without norms",
        ),
        ("mlp", {"audio_tower.conv1.weight": ONE}, "does not use: audio_tower.conv1.weight"),
    ],
)
def test_wrong_tensors_stop_start_up(write, layout, changes, message):
    folder = write(layout)
    asr.edit_tensors(folder / "model.safetensors", changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"audio_model_id": "/no/such/encoder"}, "The encoder cannot be found: /no/such/encoder"),
        ({"text_model_id": "/no/such/model"}, "The language model cannot be found: /no/such/model"),
        ({"model_type": "whisper"}, "model_type whisper"),
        ({"encoder_dim": 1280}, "encoder_dim 1280"),
        ({"projector_pool_stride": 2}, "projector.linear_1.weight has shape"),
        ({"projector_pool_stride": "four"}, "projector_pool_stride"),
        ({"audio_sample_rate": 8000}, "audio_sample_rate"),
        ({"num_beams": 0}, "In config.json, num_beams"),
        ({"use_lora": True}, "adapter_config.json is missing"),
        ({"freeze_language_model": False}, "lacks the tensors language_model."),
    ],
)
def test_a_wrong_config_stops_start_up(write, config, message):
    assert_refused(write(**config), message)


def test_a_broken_base_model_stops_start_up(write, tmp_path, language_model):
    base = shutil.copytree(language_model[0], tmp_path / "base")
    assert_refused(write(audio_model_id=str(base)), "The encoder must be Whisper")
    folder = write(text_model_id=str(base))
    asr.edit_tensors(base / "model.safetensors", {"model.norm.weight": None})
    assert_refused(folder, "lacks the tensor model.norm.weight")
    asr.edit_json(base / "config.json", hidden_act="gelu")  # so that transformers loads it
    assert_refused(folder, "lacks the tensor model.norm.weight")
    asr.edit_json(base / "config.json", model_type="llama99")
    assert_refused(folder, "needs a container with a newer transformers")


def test_each_layout_has_its_own_defaults(write):
    from speech_llm.checkpoint import ASRCheckpoint
    from speech_llm.options import OptionReader

    def defaults(layout):
        saved = {"max_new_tokens": 256, "repetition_penalty": 1.05, "top_k": None}
        config = ASRCheckpoint(str(write(layout, inference_diversity_penalty=0.5, **saved))).config
        one = OptionReader(config.generation)(Parameters({}))
        assert (one.diversity_penalty, one.temperature, one.beams) == (0.5, 0, 1)
        return one.max_new_tokens, one.min_new_tokens, one.repetition_penalty, one.normalize

    assert defaults("swiglu") == (200, 1, 1.0, True)
    assert defaults("mlp") == (256, 0, 1.05, False)


def test_swiglu_takes_the_repos_tokenizer_and_mlp_the_base_models(write):
    asr.write_tokenizer(write("swiglu"), "{{ messages[-1].content }}!")
    model = asr.load(write("swiglu"))
    assert prompt_text(model) == "Transcribe: #!"
    assert prompt_text(model, "Translate:") == "Translate: #!"
    assert model.tokenizer.stops == {asr.END_OF_TURN}
    model = asr.load(write("mlp", system_prompt=""))
    assert prompt_text(model) == "user\n# Transcribe the speech to text\nassistant\n<think></think>"
    assert model.tokenizer.stops == {asr.END_OF_TURN, asr.END_OF_TEXT}


def write_early_mlp(write, instruction):
    folder = write()
    asr.edit_tensors(folder / "model.safetensors", {"projector.norm_2.weight": None})
    if instruction is not None:
        code = f"raise SystemExit\nclass ASRModel:\n    TRANSCRIBE_PROMPT = {instruction!r}\n"
        (folder / "asr_modeling.py").write_text(code)
    return folder


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [("Transcribe: ", "Transcribe: #"), ("", "#"), ("Write it", "# Write it"), (None, "#")],
)
def test_the_early_mlp_layout_reads_its_instruction_as_text(write, instruction, expected):
    folder = write_early_mlp(write, instruction)
    model = asr.load(folder)
    assert f"user\n{expected}\nassistant" in prompt_text(model)
    first, second, gain = (t for _, t in sorted(load_file(folder / "model.safetensors").items()))
    frames = torch.randn(9, asr.ENCODER_WIDTH)
    hidden = F.rms_norm(frames[:8].view(2, -1) @ first.T, gain.shape, gain, 1e-6)
    torch.testing.assert_close(model.projector(frames), F.gelu(hidden) @ second.T)


def tune(folder, model):
    """Change every weight, and save them at the resized vocabulary without the tied head."""
    tensors = {}
    for name, parameter in model.named_parameters():
        parameter += 0.05 * torch.randn_like(parameter)
        tensors[f"language_model.{name}"] = parameter[: asr.AUDIO_ID + 1]
    asr.edit_tensors(folder / "model.safetensors", tensors)


def adapt(folder, model):
    tensors = {"base_model.model.lm_head.weight": model.lm_head.weight.clone()}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            down, up = torch.randn(4, module.in_features), torch.randn(module.out_features, 4) / 200
            module.weight += up @ down * 32 / 4
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 32}))


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
@pytest.mark.parametrize("steps", [[tune], [adapt], [tune, adapt]], ids=["tuned", "lora", "both"])
def test_tuned_weights_and_adapters_are_merged(write, tmp_path, kind, steps):
    reference = asr.write_language_model(tmp_path / "base", kind, tie_word_embeddings=True)
    flags = {"freeze_language_model": tune not in steps, "use_lora": adapt in steps}
    folder = write(text_model_id=str(tmp_path / "base"), **flags)
    for step in steps:
        step(folder, reference)
    from speech_llm.tokens import AudioPrompt

    expected = reference(torch.tensor(ROW)).logits[0, 14:, : asr.AUDIO_ID]
    model, (row,), no_frames = asr.load(folder), ROW, torch.zeros(0, asr.WIDTH)
    prompts = (AudioPrompt(tuple(row[:at]), no_frames, (row[at],)) for at in range(14, len(row)))
    found = torch.stack([asr.first_logits(model, prompt) for prompt in prompts])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_broken_adapter_stops_start_up(write, language_model):
    folder = write(use_lora=True)
    adapt(folder, copy.deepcopy(language_model[1]))
    file, name = folder / "adapter_model.safetensors", "model.layers.1.mlp.up_proj.lora_B.weight"
    asr.edit_tensors(file, {f"base_model.model.{name}": None})
    assert_refused(folder, f"lacks the tensor {name}")
    asr.edit_tensors(file, {"base_model.model.model.other.lora_A.weight": ONE})
    assert_refused(folder, "adapts model.other")
    asr.edit_json(folder / "adapter_config.json", peft_type="IA3")
    assert_refused(folder, "IA3 is not supported")


def stage(source, out, bundle=False):
    from speech_llm.stage import stage as hook

    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.py", "encoder", "language_model"))
    hook(str(source), out, bundle=bundle)
    return json.loads((out / "endpoint_config.json").read_bytes())


def test_staging_keeps_the_instruction_and_base_models_that_are_only_local(
    write, tmp_path, encoder
):
    folder = write_early_mlp(write, "Write it")
    asr.edit_json(folder / "config.json", audio_model_id=str(tmp_path / "gone"))
    shutil.copytree(encoder, tmp_path / "gone")
    expected = asr.load(folder)
    record = stage(folder, tmp_path / "once")
    shutil.rmtree(tmp_path / "gone")
    assert stage(tmp_path / "once", tmp_path / "twice") == record
    model = asr.load(tmp_path / "twice")
    assert prompt_text(model) == prompt_text(expected)
    assert torch.equal(model.encode([asr.clip()])[0], expected.encode([asr.clip()])[0])


def test_staging_pins_the_revisions_that_start_up_then_asks_for(tmp_path, monkeypatch):
    from speech_llm.checkpoint import ASRCheckpoint

    revisions = stage(asr.SMOKE, tmp_path / "out")["revisions"]
    assert [len(revision) for revision in revisions.values()] == [40, 40]
    checkpoint = ASRCheckpoint(str(tmp_path / "out"))
    monkeypatch.setattr("speech_llm.checkpoint.locate", lambda *asked: asked)
    assert dict(map(checkpoint.base_model, checkpoint.base_ids)) == revisions
    monkeypatch.undo()
    asr.edit_json(tmp_path / "out" / "endpoint_config.json", format=2)
    assert_refused(tmp_path / "out", "has format 2")
