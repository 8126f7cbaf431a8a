"""Each thing that training leaves gives the outputs of the tool that wrote it."""

import copy
import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GPT2LMHeadModel,
    WhisperForConditionalGeneration,
)

from shared.audio.chunks import Chunk
from shared.checkpoints.source import ModelFiles
from shared.errors import StartupError
from shared.finetunes.preparing import loadable
from shared.models.whisper.config import WhisperConfig
from shared.models.whisper.rules import TokenRules, apply_rules
from shared.speech.engine import Align, SpeechOptions
from support import classifier, finetunes, gpt, whisper
from support.audio import samples
from support.finetunes import adapt, edit, read, save_gpt2, train
from support.handlers import make_handler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT = "Hello, wörld"
IDS = torch.tensor([gpt.byte_tokenizer().encode(TEXT).ids])
BEST = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
SENTENCES = classifier.SENTENCES[:3]
PLAIN = SpeechOptions(language="en", max_new_tokens=6, suppress_tokens=False, retries=False)


def assert_scores_as(path, model, **environment):
    handler = make_handler("custom_gpt", path, DEVICE="cpu", DTYPE="float32", **environment)
    reply = gpt.ask(handler, TEXT, decoder_input_details=True, max_new_tokens=0)
    found = [token["logprob"] for token in reply[0]["details"]["prefill"][1:]]
    with torch.no_grad():
        expected = model.eval()(IDS).logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])
    assert_allclose(found, expected[:, 0], atol=2e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True, "bias": "all", "target_modules": ["c_attn", "c_proj", "c_fc"]},
        {"use_dora": True, "target_modules": ["c_attn", "c_proj", "wte"]},
        {
            "target_modules": "all-linear",
            "lora_bias": True,
            "rank_pattern": {"h.1.attn.c_attn": 2, "c_fc": 6},
            "alpha_pattern": {r"h\.0\.mlp\..*": 3},
        },
        {"target_modules": ["c_proj", "lm_head"], "modules_to_save": ["wte", "ln_f"]},
        {"bias": "all", "modules_to_save": ["ln_f", "h.0.mlp"]},
        {"target_modules": ["c_attn", "wte"], "ensure_weight_tying": True},
        {"modules_to_save": ["wte"], "ensure_weight_tying": True},
    ],
    ids=["lora", "rslora", "dora", "patterns", "untied", "biases", "tied", "tied copy"],
)
def test_a_gpt2_adapter(tmp_path, settings):
    base = GPT2LMHeadModel.from_pretrained(save_gpt2(tmp_path / "base", bare=True))
    model = adapt(base, tmp_path / "adapter", task_type="CAUSAL_LM", **settings)
    assert_scores_as(tmp_path / "adapter", model)


def test_an_adapter_with_added_tokens_needs_their_tokenizer_and_may_be_sharded(tmp_path):
    base = GPT2LMHeadModel.from_pretrained(save_gpt2(tmp_path / "base"))
    base.resize_token_embeddings(gpt.TOKENS + 2, mean_resizing=False)
    model = adapt(base, tmp_path / "adapter")
    with pytest.raises(StartupError, match="set TOKENIZER"):
        make_handler("custom_gpt", tmp_path / "adapter")
    tokenizer = gpt.byte_tokenizer()
    tokenizer.add_tokens(["<one>", "<two>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with mock.patch("shared.checkpoints.writing._SHARD_BYTES", 200_000):
        assert_scores_as(tmp_path / "adapter", model, TOKENIZER=str(tmp_path))


def test_a_trainers_folder_gives_its_top_then_its_best_then_its_last(tmp_path, logged):
    base, run = save_gpt2(tmp_path / "base"), tmp_path / "run"
    example = {"input_ids": IDS[0], "labels": IDS[0]}
    train(GPT2LMHeadModel.from_pretrained(base), run, example, **BEST)

    def saved(step):
        return GPT2LMHeadModel.from_pretrained(run / f"checkpoint-{step}")

    assert_scores_as(run, saved(2), TOKENIZER=str(base))
    assert any("checkpoint-2, which trainer_state.json names as the best" in one for one in logged)
    gpt.save_tokenizer(run)
    assert_scores_as(run / "checkpoint-1", saved(1))
    assert not [file for file in loadable(str(run), "gpt").iterdir() if ".pt" in file.name]

    shutil.rmtree(run / "checkpoint-2")
    shutil.copytree(run / "checkpoint-3", run / "checkpoint-10")
    shutil.copytree(run / "checkpoint-1", run / "checkpoint-11")
    (run / "checkpoint-11/trainer_state.json").unlink()  # as if the run had died while saving
    assert_scores_as(run, saved(3))
    assert any("checkpoint-10, the last" in line for line in logged)
    saved(1).save_pretrained(run)
    assert loadable(str(run), "gpt") == run


@pytest.mark.parametrize("version", [1, 3, 5])
def test_llm_c(tmp_path, version):
    model = copy.deepcopy(gpt.reference(vocab_size=gpt.TOKENS))
    gpt.save_tokenizer(tmp_path)
    finetunes.save_llm_c(file := tmp_path / "model_00000020.bin", model, version)
    for other in ("model_00000010.bin", "state_00000020_00000.bin"):
        (tmp_path / other).write_bytes(file.read_bytes()[:2000])
    assert_scores_as(tmp_path, model.bfloat16().float() if version == 5 else model)
    with pytest.raises(StartupError, match="cut off or damaged: it has 2,000 bytes"):
        loadable(str(tmp_path / "model_00000010.bin"), "gpt")


def encoder_with_no_head(folder, kind, auto):
    config = AutoConfig.from_pretrained(classifier.tiny(kind), num_labels=2)
    auto.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(classifier.tiny(kind)).save_pretrained(folder)
    return folder


def assert_classifies_as(path, model, tokenizer, **environment):
    inputs = AutoTokenizer.from_pretrained(tokenizer)(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = model.eval()(**inputs).logits.softmax(-1)
    handler = classifier.start(path, **environment)
    assert_allclose(classifier.scores(handler, SENTENCES), expected, atol=1e-4)
    return handler


@pytest.mark.parametrize(
    ("kind", "auto", "settings"),
    [
        ("bert", AutoModel, {"use_dora": True}),
        ("distilbert", AutoModelForMaskedLM, {"target_modules": ["q_lin", "v_lin"]}),
        ("roberta", AutoModelForMaskedLM, {"use_rslora": True}),
        ("bert", AutoModel, {"bias": "all"}),
        ("distilbert", AutoModel, {"bias": "all", "target_modules": ["q_lin"], "use_dora": True}),
        ("roberta", AutoModelForMaskedLM, {"bias": "all", "target_modules": "all-linear"}),
        ("electra", AutoModel, {"bias": "all"}),
        ("bert", AutoModel, {"bias": "lora_only", "lora_bias": True}),
    ],
)
def test_a_classifiers_adapter_brings_its_head(tmp_path, kind, auto, settings):
    base = encoder_with_no_head(tmp_path / "base", kind, auto)
    labels = {0: "none", 1: "soft", 2: "hard", 3: "both"}
    model = AutoModelForSequenceClassification.from_pretrained(base, id2label=labels)
    adapted = adapt(model, tmp_path / "adapter", task_type="SEQ_CLS", **settings)
    assert_classifies_as(tmp_path / "adapter", adapted, base)
    model.config.save_pretrained(tmp_path / "adapter")
    config = read(loadable(str(tmp_path / "adapter"), "classifier") / "config.json")
    assert list(config["id2label"].values()) == list(labels.values())
    assert config["architectures"] == [type(model).__name__]


def test_an_adapter_with_no_head_needs_its_bases(tmp_path):
    load = AutoModelForSequenceClassification.from_pretrained
    adapted = adapt(load(classifier.tiny()), tmp_path / "a")
    assert_classifies_as(tmp_path / "a", adapted, classifier.tiny())
    adapt(load(encoder_with_no_head(tmp_path / "base", "bert", AutoModel)), tmp_path / "b")
    with pytest.raises(StartupError, match=r'no classification head.*task_type="SEQ_CLS"'):
        classifier.start(tmp_path / "b")


def test_the_bases_labels_go_with_the_bases_head_only(tmp_path):
    names = {"0": "bad", "1": "good"}
    base = classifier.changed_copy(
        classifier.tiny(num_labels=2),
        tmp_path,
        id2label=names,
        problem_type="multi_label_classification",
    )

    def served(adapter):
        config = read(loadable(str(adapter), "classifier") / "config.json")
        return list(config["id2label"].values()), config["problem_type"]

    def trained(folder, settings, **changes):
        model = AutoModelForSequenceClassification.from_pretrained(base, **changes)
        adapt(model, tmp_path / folder, **settings)
        return tmp_path / folder

    kind, whole = "multi_label_classification", {"task_type": "SEQ_CLS"}
    plain = ["LABEL_0", "LABEL_1"]
    assert served(trained("kept", {})) == (["bad", "good"], kind)
    assert served(trained("retrained", whole)) == (plain, kind)
    assert served(trained("adapted", {"target_modules": ["classifier"]})) == (plain, kind)
    more = {"id2label": dict(enumerate("abc")), "ignore_mismatched_sizes": True}
    assert served(trained("run/checkpoint-1", whole, **more)) == ([*plain, "LABEL_2"], None)
    AutoConfig.for_model("bert", id2label=more["id2label"]).save_pretrained(tmp_path / "run")
    assert served(tmp_path / "run") == (["a", "b", "c"], None)
    # transformers 4 saves neither two default labels nor a problem_type of None.
    (tmp_path / "retrained/config.json").write_text('{"model_type": "bert"}')
    assert served(tmp_path / "retrained") == (plain, None)


def test_an_adapter_beside_whole_weights_loads_as_in_transformers(tmp_path):
    load, named = AutoModelForSequenceClassification.from_pretrained, classifier.tiny()
    both = shutil.copytree(classifier.tiny(seed=1), tmp_path / "run/checkpoint-1")
    on_the_named_base = adapt(load(named), both, task_type="SEQ_CLS")
    assert_classifies_as(both, load(both), named)
    assert_classifies_as(both.parent, load(both), named)
    # Naming the whole weights leaves the adapter out, also of what is staged.
    assert_classifies_as(both / "model.safetensors", load(classifier.tiny(seed=1)), named)
    assert not [*loadable(str(both / "model.safetensors"), "classifier").glob("adapter*")]

    hub = replace(ModelFiles.open(str(both)), root="me/both", revision="0" * 40)
    with (
        mock.patch("shared.checkpoints.source._on_the_hub", return_value=hub),
        mock.patch("huggingface_hub.hf_hub_download", lambda _, name, revision: both / name),
    ):
        assert_classifies_as("me/both", on_the_named_base, named)

    (both / "adapter_model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"adapter_model\.safetensors is missing"):
        classifier.start(both)


def test_a_classifiers_checkpoint_takes_a_tokenizer_only_where_it_is_certain(tmp_path):
    base = classifier.tiny()
    model = AutoModelForSequenceClassification.from_pretrained(base)
    train(model, tmp_path, {"input_ids": [0, 9, 2], "labels": 1}, max_steps=1)
    with pytest.raises(StartupError, match="Set TOKENIZER, or pass --tokenizer"):
        classifier.start(tmp_path)
    assert_classifies_as(tmp_path, model, base, TOKENIZER=str(base))
    edit(tmp_path / "checkpoint-1/config.json", _name_or_path=str(base))  # as transformers 4 did
    assert_classifies_as(tmp_path / "checkpoint-1", model, base)
    edit(tmp_path / "checkpoint-1/config.json", vocab_size=model.config.vocab_size + 1)
    with pytest.raises(StartupError, match="Set TOKENIZER"):
        classifier.start(tmp_path)


def assert_decodes_as(path, model):
    """Gives our model, and its decoding."""
    from transformers import WhisperFeatureExtractor

    folder, clip = loadable(str(path), "whisper"), samples()[:16000]
    ours = whisper.load(folder)
    (decoding,) = whisper.decode(ours, [clip], PLAIN)
    prompt = [ours.vocabulary.start, *ours.vocabulary.instructions("en", PLAIN)]
    extract = WhisperFeatureExtractor.from_pretrained(folder)
    features = extract(clip, sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        ids = torch.tensor([prompt + decoding.tokens[:-1]])
        logits = model.eval()(input_features=features, decoder_input_ids=ids).logits
    best = logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
    assert decoding.tokens == best.indices.tolist()
    assert decoding.passages[0].mean_log_probability == pytest.approx(
        float(best.values.mean()), abs=1e-4
    )
    return ours, decoding


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"target_modules": ["k_proj", "fc2"], "lora_bias": True, "bias": "all"}],
    ids=["dora", "biases"],
)
def test_a_whisper_adapter(tmp_path, settings):
    whisper.random_checkpoint(tmp_path / "base")
    base = WhisperForConditionalGeneration.from_pretrained(tmp_path / "base")
    layers = ["q_proj", "v_proj", "fc1", "conv1", "proj_out"]
    adapted = adapt(base, tmp_path / "adapter", **{"target_modules": layers} | settings)
    base.model.encoder.conv1.stride = (1,)  # which transformers reads, and peft's layer hides
    assert_decodes_as(tmp_path / "adapter", adapted)


def test_a_whisper_checkpoint_has_the_tokenizer_of_its_vocabulary(tmp_path):
    model = whisper.random_checkpoint(tmp_path / "base", encoder_layers=1)
    example = {"input_features": torch.zeros(80, 3000), "labels": [50258, 9, 50257]}
    assert_decodes_as(train(model, tmp_path / "run", example, max_steps=1), model)


def test_openais_own_file_with_its_alignment_heads(tmp_path):
    tiny = whisper.folder(whisper.TINY)
    tensors = load_file(tiny / "model.safetensors")
    finetunes.save_openai_whisper(tmp_path / "tiny.pt", tensors, read(tiny / "config.json"))
    folder = loadable(str(tmp_path / "tiny.pt"), "whisper")
    assert WhisperConfig.read(folder) == WhisperConfig.read(tiny)
    found = load_file(folder / "model.safetensors")
    assert found.keys() == tensors.keys()
    assert all(found[name].equal(tensor.half()) for name, tensor in tensors.items())
    torch.save(tensors, tmp_path / "tiny.pt")
    with pytest.raises(StartupError, match="not a checkpoint of openai-whisper"):
        loadable(str(tmp_path), "whisper")


def test_an_outdated_generation_config_gets_the_released_models_heads(tmp_path):
    tiny = whisper.folder(whisper.TINY)
    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_length": 448}))
    assert WhisperConfig.read(tmp_path).alignment_heads == WhisperConfig.read(tiny).alignment_heads


def test_a_distilled_whisper_with_added_tokens_writes_and_times_them(tmp_path):
    model = whisper.random_checkpoint(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_tokens(["Kubernetes"])
    tokenizer.add_special_tokens(["<|br2|>", "<|xx|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model.resize_token_embeddings(51868, pad_to_multiple_of=8, mean_resizing=False)
    with torch.no_grad():  # which makes the new word the likeliest everywhere
        model.model.decoder.layer_norm.bias += 1
        model.proj_out.weight[51865] = 0.2
    model.save_pretrained(tmp_path)
    edit(tmp_path / "generation_config.json", alignment_heads=[[25, 6]])  # its teacher's
    ours, decoding = assert_decodes_as(tmp_path, model)
    assert decoding.text == "Kubernetes" * 6 and "xx" in ours.vocabulary.languages
    ((words,),) = whisper.run(ours, [Align(Chunk(0, samples()[:16000]), PLAIN, decoding)])
    assert [word.text for word in words] == [decoding.text] and 0 < words[0].end <= 1


@pytest.mark.parametrize("history", [[-1, -1], [12, 3, 3], [12, 3, 20], [12, 3, 20, 20, 3]])
@pytest.mark.parametrize("lift", [0, 20])
def test_the_timestamp_rules_treat_an_added_token_as_any_word(history, lift):
    word, added, rules = 3, 10 + 1501, TokenRules(end=5, first_timestamp=10, timestamps=True)
    plain = torch.zeros(added)
    plain[word] = lift
    grown = torch.cat([torch.zeros(added), plain[word, None]])
    apply_rules(plain, torch.tensor(history), rules)
    apply_rules(grown, torch.tensor([added if one == word else one for one in history]), rules)
    assert grown[word + 1 : added].equal(plain[word + 1 :]) and grown[added] == plain[word]
