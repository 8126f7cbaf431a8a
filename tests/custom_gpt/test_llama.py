"""The Llama family against transformers: loading, generating, scoring, adapters and staging."""

import copy
import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, processors

from shared.errors import StartupError, TooLargeError
from support import asr, gpt, host, llama
from support.gpt import ask
from support.gpu import as_on_a_gpu
from support.handlers import ROOT
from support.llama import END_OF_TEXT, END_OF_TURN, GREEDY, assert_follows, edit_json, start

PROMPT = list(range(40, 70))
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA3_ROPE |= {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}
FAMILY = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "mistral": {"sliding_window": 64},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "smollm3": {},
}


def details(handler, prompt=PROMPT, **parameters):
    parameters = GREEDY | {"max_new_tokens": 16, "ignore_eos": True} | parameters
    return ask(handler, [prompt], **parameters)[0][0]["details"]


@pytest.mark.parametrize("kind", FAMILY)
def test_each_kind_gives_transformers_tokens_and_scores(kind, tmp_path):
    model = llama.write(tmp_path, kind, **FAMILY[kind])
    assert_follows(model, PROMPT, details(start(tmp_path)))

    default = start(tmp_path, "auto")
    assert gpt.engine_of(default).model.decoder.description == "8-bit kernels"
    assert_follows(model, PROMPT, details(default), tolerance=0.4)
    scored = details(default, decoder_input_details=True)["prefill"][1:]
    expected = llama.logprobs(model, PROMPT[:-1])[range(len(scored)), PROMPT[1:]]
    assert [token["logprob"] for token in scored] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_gpus_captured_steps_give_the_same_up_to_the_context(saved_llama):
    folder, model = saved_llama
    with as_on_a_gpu(free_bytes=2**24) as captured:
        found = details(start(folder, MAX_MODEL_LEN="40"))
    assert captured and found["generated_tokens"] == 10
    assert_follows(model, PROMPT, found)


def test_serving_does_not_import_transformers(saved_llama):
    script = (
        "import sys, handler; chat = {'messages': [{'role': 'user', 'content': 'Hi'}]}\n"
        "reply = handler.EndpointHandler(sys.argv[1])(chat)\n"
        "print(*reply[0], 'transformers' in sys.modules)"
    )
    done = host.run(sys.executable, "-c", script, saved_llama[0], cwd=ROOT / "custom_gpt")
    assert done.stdout.split() == ["generated_text", "False"]


def test_a_text_stops_at_the_context_and_a_longer_prompt_is_refused(saved_llama):
    folder, model = saved_llama
    handler = start(folder, MAX_MODEL_LEN="40")
    found = details(handler, max_new_tokens=100)
    assert (found["generated_tokens"], found["finish_reason"]) == (10, "length")
    assert_follows(model, PROMPT, found)
    assert details(handler, [7] * 40)["generated_tokens"] == 1
    assert handler.stats.prompt_tokens == len(PROMPT) + 40  # each was prefilled once
    with pytest.raises(
        TooLargeError, match=r"41 tokens.*context is 40.*MAX_MODEL_LEN, up to 2,048"
    ):
        details(handler, [7] * 41)


def test_the_context_is_bounded_by_a_default_a_setting_and_a_sliding_window(llama_folder):
    edit_json(llama_folder / "config.json", max_position_embeddings=131_072)
    assert start(llama_folder).tokenizer.max_model_len == 8192
    whole = start(llama_folder, "auto", MAX_MODEL_LEN="131072")
    assert whole.tokenizer.max_model_len == 131_072
    assert details(whole)["generated_tokens"] == 16
    with pytest.raises(StartupError, match=r"MAX_MODEL_LEN must be .* 131072"):
        start(llama_folder, MAX_MODEL_LEN="131073")
    edit_json(llama_folder / "config.json", model_type="mistral", sliding_window=48)
    assert start(llama_folder).tokenizer.max_model_len == 48


def test_every_end_token_ends_a_text(saved_llama):
    handler = start(saved_llama[0])
    for end in (END_OF_TEXT, END_OF_TURN):
        found = details(handler, ignore_eos=False, logit_bias={end: 100})
        assert (found["generated_tokens"], found["finish_reason"]) == (1, "eos_token")


def test_a_prompt_and_a_conversation_each_get_one_bos_token(llama_folder):
    tokenizer = Tokenizer.from_file(str(llama_folder / "tokenizer.json"))
    bos = ("<|endoftext|>", END_OF_TEXT)
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    tokenizer.save(str(llama_folder / "tokenizer.json"))
    edit_json(llama_folder / "tokenizer_config.json", bos_token=bos[0])
    (llama_folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    handler = start(llama_folder)
    for inputs in ("Hi", [{"role": "user", "content": "Hi"}]):
        (reply,) = ask(handler, inputs, **GREEDY, max_new_tokens=0, decoder_input_details=True)
        assert [token["id"] for token in reply["details"]["prefill"]] == tokenizer.encode("Hi").ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "has attention_bias, which this endpoint does not compute"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "has use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "has quantization_config"),
        ({"hidden_act": "gelu"}, "has hidden_act gelu"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "has rope_type yarn"),
        ({"partial_rotary_factor": 0.5}, "has partial_rotary_factor 0.5"),
        ({"model_type": "qwen3_moe"}, "is a qwen3_moe model"),
        ({"num_hidden_layers": 3}, "does not use: model.layers.3"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_a_config_that_the_decoder_cannot_compute_is_refused(llama_folder, changes, message):
    edit_json(llama_folder / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        start(llama_folder)


def test_a_broken_tensor_or_a_missing_tokenizer_is_named(llama_folder):
    changes = {"model.norm.weight": torch.full([asr.WIDTH], torch.nan)}
    asr.edit_tensors(llama_folder / "model.safetensors", changes)
    with pytest.raises(StartupError, match=r"model\.norm\.weight holds NaN"):
        start(llama_folder)
    (llama_folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        start(llama_folder)


def write_adapter(saved_llama, folder, **settings):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **settings)
    tuned = peft.get_peft_model(copy.deepcopy(saved_llama[1]), config).eval()
    for name, parameter in tuned.named_parameters():
        if "modules_to_save" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.peft_config["default"].base_model_name_or_path = str(saved_llama[0])
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "v_proj"]},
    ],
    ids=["layers", "head", "embedding"],
)
def test_an_adapter_is_merged(saved_llama, tmp_path, settings):
    tuned = write_adapter(saved_llama, tmp_path, **settings)
    assert_follows(tuned, PROMPT, details(start(tmp_path)))


def test_an_adapter_takes_its_bases_chat_template(saved_llama, tmp_path):
    write_adapter(saved_llama, tmp_path, target_modules=["q_proj"])
    assert start(tmp_path).chat_defaults


def test_staging_keeps_the_precision_the_template_and_the_end_tokens(saved_llama, llama_folder):
    from gpt_serving.stage import convert

    (llama_folder / "model.safetensors").unlink()
    half = copy.deepcopy(saved_llama[1]).bfloat16()
    half.save_pretrained(llama_folder, max_shard_size="100KB")
    edit_json(llama_folder / "generation_config.json", eos_token_id=[END_OF_TEXT, END_OF_TURN])
    (out := llama_folder.parent / "out").mkdir()
    convert(str(llama_folder), out)
    assert {one.dtype for one in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
    assert len(json.loads((out / "generation_config.json").read_bytes())["eos_token_id"]) == 2
    source, staged = (ask(start(one), llama.CONVERSATION, **GREEDY) for one in (llama_folder, out))
    assert source == staged


@pytest.mark.long
def test_smollm2_gives_transformers_tokens():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(llama.SMOLLM2, dtype=torch.float32)
    tokenizer, exact = AutoTokenizer.from_pretrained(llama.SMOLLM2), start(llama.SMOLLM2)
    rounded = start(llama.SMOLLM2, "auto")
    for messages in (llama.CONVERSATION, [{"role": "user", "content": "Explain the tides."}]):
        prompt = llama.chat_ids(tokenizer, messages)
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=48, do_sample=False)
        (reply,) = ask(exact, messages, **GREEDY, max_new_tokens=48, decoder_input_details=True)
        tokens = reply["details"]["prefill"] + reply["details"]["tokens"]
        assert [token["id"] for token in tokens] == expected[0].tolist()
        (reply,) = ask(rounded, messages, **GREEDY, max_new_tokens=48)
        assert_follows(model, prompt, reply["details"], 0.5, model.config.vocab_size)
