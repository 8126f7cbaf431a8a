"""A model that an endpoint cannot serve is refused by what it is, before its weights are read."""

import json

import pytest

from shared.errors import StartupError
from support.handlers import make_handler
from support.toy import write

CLASSIFIER = "bert_oja_skillless"
SPEECH = ["whisper_fr", "whisper_vllm", "asr_llm"]
CT2 = {"model.bin": "", "vocabulary.txt": "", "config.json": '{"lang_ids": []}'}


def saved(architecture, model_type="bert"):
    """The weights are no safetensors file, so reading them would give another error."""
    config = {"model_type": model_type, "architectures": [architecture]}
    return {"config.json": json.dumps(config), "model.safetensors": "", "vocab.txt": ""}


def adapter(**settings):
    settings = {"peft_type": "LORA", "base_model_name_or_path": "base"} | settings
    return {"adapter_config.json": json.dumps(settings), "adapter_model.safetensors": ""}


@pytest.mark.parametrize(
    ("folders", "name", "files", "message"),
    [
        (SPEECH, "faster-whisper-small.en", CT2, "CTranslate2.*instead, openai/whisper-small.en$"),
        (SPEECH, "faster-distil-whisper-large-v3", CT2, "distil-whisper/distil-large-v3$"),
        (SPEECH, "ct2", CT2 | {"README.md": "converter --model me/mine \\"}, "instead, me/mine$"),
        (SPEECH, "my-faster-model", CT2, "was given to the converter"),
        (SPEECH, "a", {"ggml-large-v3-turbo-q5_0.bin": ""}, "ggml.*whisper-large-v3-turbo$"),
        ([*SPEECH, "custom_gpt"], "a", {"mine.bin": "lmgg"}, "a ggml conversion"),
        (SPEECH, "a", saved("Wav2Vec2ForPreTraining", "wav2vec2"), "no CTC head.*Wav2Vec2ForCTC"),
        (SPEECH, "a", saved("HubertForCTC", "hubert"), "a hubert model.*with no handler"),
        ([*SPEECH, "asr_llm"], "a", saved("Voxtral", "voxtral"), "a Voxtral model.*vLLM's own"),
        (SPEECH, "a", saved("Qwen3ASR", "qwen3_asr"), "a Qwen3-ASR model.*vLLM's own server"),
        (["asr_llm"], "a", saved("ParakeetForTDT", "parakeet_tdt"), "Give it to whisper_fr"),
        (SPEECH, "a", {"parakeet-tdt-0.6b-v2.nemo": ""}, "a .nemo file.*transformers' format"),
        (["custom_gpt"], "a", {"state_step001750.pt": "attn.c_q.weight"}, "a modded-nanogpt"),
        (["custom_gpt"], "a", {"mine.pt": "blocks.0.attn.qkvo_w"}, "a modded-nanogpt model"),
        (["custom_gpt"], "a", saved("NanoChatForCausalLM", "nanochat"), "nanochat's own scripts"),
        (["custom_gpt"], "a", {"model_000650.pt": "transformer.h.0.attn.c_q.weight"}, "nanochat"),
        (
            ["custom_gpt"],
            "a",
            {"model_000650.pt": "", "meta_000650.json": '{"model_config": {"n_kv_head": 10}}'},
            "a nanochat model",
        ),
        ([CLASSIFIER], "a", saved("BertForTokenClassification"), "tagger.*token-classification"),
        ([CLASSIFIER], "a", saved("BertForQuestionAnswering"), "a question-answering model"),
        ([CLASSIFIER], "a", saved("BertModel") | {"modules.json": "[]"}, "an embedding model"),
        ([CLASSIFIER], "a", saved("BertModel"), "a bare encoder.*Fine-tune it with"),
        ([CLASSIFIER], "a", saved("RobertaForMaskedLM", "roberta"), "no classification head"),
        ([CLASSIFIER], "a", adapter(task_type="TOKEN_CLS"), "an adapter for a token tagger"),
        (["custom_gpt"], "a", adapter(task_type="SEQ_CLS"), "Choose the classifier's folder"),
        (["custom_gpt"], "a", adapter(), "an adapter for .*base, a gemma model"),
        (["whisper_fr"], "a", adapter(peft_type="ADALORA"), "method ADALORA is not.*merge_and_un"),
        (["custom_gpt"], "a", adapter(peft_type="PREFIX_TUNING"), "PREFIX_TUNING is not supported"),
        (["custom_gpt"], "a", adapter(init_lora_weights="pissa"), "pissa is not supported"),
        (["custom_gpt"], "a", adapter(trainable_token_indices=[1]), "trainable_token_indices is"),
        (["custom_gpt"], "a", adapter(base_model_name_or_path="/gone"), "Set base_model_name_or"),
    ],
)
def test_start_up_says_what_it_is_and_what_to_do(
    folders, name, files, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "base", saved("GemmaForCausalLM", "gemma"))
    for folder in folders:
        with pytest.raises(StartupError, match=message):
            make_handler(folder, write(tmp_path / name, files))


def test_a_real_tagger_is_refused_from_its_config_alone(monkeypatch):
    monkeypatch.setattr("shared.finetunes.preparing.locate", None)
    with pytest.raises(StartupError, match="dslim/bert-base-NER is a token tagger"):
        make_handler(CLASSIFIER, "dslim/bert-base-NER")
