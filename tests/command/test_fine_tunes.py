"""What training leaves, through the command: staged whole, checked, and started offline."""

import copy
import json

import pytest
from safetensors.torch import load_file

from support import classifier, finetunes, gpt, whisper
from support.finetunes import adapt, save_gpt2, train
from support.handlers import ROOT
from support.toy import read, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

GPT, CLASSIFIER = ROOT / "custom_gpt", ROOT / "bert_oja_skillless"
EXAMPLE = {"input_ids": [5, 6, 7], "labels": [5, 6, 7]}


@pytest.fixture(autouse=True)
def no_tokenizer_is_left_set(monkeypatch):
    monkeypatch.setenv("TOKENIZER", "")


def load(auto, folder):
    import transformers

    return getattr(transformers, auto).from_pretrained(folder)


def test_an_adapter_on_the_hub_is_merged_once_and_its_base_recorded(cli, hub, tmp_path):
    revision = hub.push("lab/base", read(save_gpt2(tmp_path / "base")))
    adapted = adapt(load("GPT2LMHeadModel", tmp_path / "base"), tmp_path / "adapter")
    finetunes.edit(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="lab/base")
    files = read(tmp_path / "adapter") | {"optimizer.pt": b"large"}
    hub.push("me/run", {f"checkpoint-7/{name}": content for name, content in files.items()})
    output = cli("stage", GPT, "--out", tmp_path / "out", "--weights", "me/run").output
    assert "Taking me/run/checkpoint-7, the last" in output
    staged = read(tmp_path / "out")
    record = json.loads(staged["endpoint-handlers.json"])
    assert record["weights"]["base"] == {"repo": "lab/base", "revision": revision}
    assert revision in staged["README.md"].decode()
    assert not [name for name in record["weight_files"] if "adapter" in name or ".pt" in name]
    assert not [call for call in hub.called("resolve") if "optimizer" in call]
    found = load_file(tmp_path / "out/model.safetensors")
    expected = adapted.merge_and_unload().transformer.h[1].attn.c_attn.weight.T
    assert found["transformer.transformer.h.1.attn.c_attn.weight"].allclose(expected, atol=1e-6)


@pytest.mark.parametrize(
    ("folder", "files", "message"),
    [
        ("whisper_fr", {"model.bin": "x", "vocabulary.txt": "x"}, "openai/whisper-tiny"),
        (
            "bert_oja_skillless",
            {"model.safetensors": "x", "config.json": '{"architectures": ["BertForMaskedLM"]}'},
            "a bare encoder",
        ),
    ],
)
def test_check_refuses_a_model_by_what_it_is(cli, hub, folder, files, message):
    hub.push("lab/faster-whisper-tiny", files)
    output = cli("check", ROOT / folder, "--weights", "lab/faster-whisper-tiny", ok=False).output
    assert message in output and "Traceback" not in output
    assert not [call for call in hub.called("resolve") if "/model." in call]


def test_a_folder_of_ones_own_takes_no_checkpoints(cli, toy, tmp_path):
    write(tmp_path / "run", {"checkpoint-1/config.json": "{}", "optimizer.pt": ""})
    assert "holds no weights" in cli("check", "toy", "--weights", "run", ok=False).output


def gpt2_adapter(path):
    adapt(load("GPT2LMHeadModel", save_gpt2(path / "base")), path / "made", use_dora=True)
    return GPT, path / "made"


def gpt2_run_of_an_adapter(path):
    adapted = adapt(load("GPT2LMHeadModel", save_gpt2(path / "base")), path / "unused")
    return GPT, train(adapted, path / "run", EXAMPLE)


def llm_c(path):
    model = copy.deepcopy(gpt.reference(vocab_size=50257))
    finetunes.save_llm_c(path / "gpt2_bf16.bin", model, version=5)
    return GPT, path / "gpt2_bf16.bin"


def classifier_adapter(path):
    model = load("AutoModelForSequenceClassification", classifier.tiny())
    adapt(model, path, task_type="SEQ_CLS")
    return CLASSIFIER, path


def classifier_run(path):
    model = load("AutoModelForSequenceClassification", classifier.tiny())
    train(model, path, EXAMPLE | {"labels": 1})
    return CLASSIFIER, path, "--tokenizer", classifier.tiny()


def whisper_adapter(path):
    model = load("WhisperForConditionalGeneration", whisper.TINY)
    adapt(model, path, target_modules=["q_proj"], lora_alpha=1)
    return ROOT / "whisper_fr", path


def whisper_run(path):
    import torch

    model = whisper.random_checkpoint(path / "base")
    example = {"input_features": torch.zeros(80, 3000), "labels": [50258, 9, 50257]}
    return ROOT / "whisper_fr", train(model, path / "run", example, max_steps=1)


def openai_english(path):
    folder = whisper.folder("openai/whisper-tiny.en")
    tensors, config = (
        load_file(folder / "model.safetensors"),
        finetunes.read(folder / "config.json"),
    )
    finetunes.save_openai_whisper(path / "tiny.en.pt", tensors, config)
    return ROOT / "whisper_vllm", path / "tiny.en.pt"


def asr_llm_run(path):
    return ROOT / "asr_llm", write(path / "checkpoint-5", read(ROOT / "asr_llm/smoke")).parent


@pytest.mark.long
@pytest.mark.parametrize(
    "make",
    [
        *(gpt2_adapter, gpt2_run_of_an_adapter, llm_c, classifier_adapter, classifier_run),
        *(whisper_adapter, whisper_run, openai_english, asr_llm_run),
    ],
)
def test_it_passes_check_which_starts_the_staged_repo_offline(make, tmp_path, capfd):
    from endpoint_handlers.cli import main

    folder, *weights = make(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        main(["check", str(folder), "--weights", *map(str, weights)])
    output = "".join(capfd.readouterr())
    assert stopped.value.code == 0, output
    assert "ok     hf-serve" in output and "smoke weights" not in output
