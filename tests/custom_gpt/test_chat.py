"""Conversations: their token ids against transformers', their defaults, and their refusals."""

import shutil

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shared.errors import RequestError, StartupError, TooLargeError
from support import asr, gpt, llama
from support.gpt import ask
from support.llama import CONVERSATION, END_OF_TURN, GREEDY, START_OF_TURN, edit_json, start

# It uses all that transformers adds to Jinja, and builds its special tokens from parts.
DEMANDING = """
{%- set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "system" and not loop.first %}
        {{ raise_exception("A system message must come first: " + message.content) }}
    {% elif message.role == "system" %}
{{ dict(day=strftime_now("%Y"), says=message.content + " <é>") | tojson(indent=1) }}
        {% continue %}
    {% endif %}
    {% set seen.turns = seen.turns + 1 %}
{{ "<|im_" + "start|>" + message.role }}
    {% generation %}
 {{ message.content | trim }}{{ eos_token }}
    {% endgeneration %}
{% endfor %}
{% if add_generation_prompt and tools is none %}<|im_start|>{{ seen.turns }}{{ note }}{% endif %}
"""


@pytest.fixture(scope="module")
def chatting(saved_llama):
    return start(saved_llama[0])


def prompt_ids(handler, messages, **parameters):
    (reply,) = ask(handler, messages, max_new_tokens=0, decoder_input_details=True, **parameters)
    return [token["id"] for token in reply["details"]["prefill"]]


def said(text):
    return [{"role": "user", "content": text}]


def write_spaced_tokenizer(folder):
    """As Mistral's: only a text's start gets a space, and <|im_end|> swallows those around it."""
    letters = ["?", "▁", "\n", *map(chr, range(33, 127))]
    vocabulary = {letter: n for n, letter in enumerate(dict.fromkeys(letters))}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace()
    end = AddedToken("<|im_end|>", lstrip=True, rstrip=True, normalized=False)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", end])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("spaced", [False, True])
@pytest.mark.parametrize("template", [asr.TEMPLATE, DEMANDING], ids=["plain", "demanding"])
def test_the_prompt_has_the_ids_that_transformers_gives(llama_folder, template, spaced):
    (llama_folder / "chat_template.jinja").write_text(template)
    if spaced:
        write_spaced_tokenizer(llama_folder)
    handler, tokenizer = start(llama_folder), PreTrainedTokenizerFast.from_pretrained(llama_folder)
    for variables in ({}, {"enable_thinking": False, "note": "Go on"}):
        expected = llama.chat_ids(tokenizer, CONVERSATION, **variables)
        assert prompt_ids(handler, CONVERSATION, chat_template_kwargs=variables) == expected


@pytest.mark.parametrize(
    ("file", "stored"),
    [
        ("chat_template.json", asr.TEMPLATE),
        ("tokenizer_config.json", asr.TEMPLATE),
        (
            "tokenizer_config.json",
            [{"name": "rag", "template": "x"}, {"name": "default", "template": asr.TEMPLATE}],
        ),
    ],
    ids=["json", "config", "named"],
)
def test_a_template_is_found_in_each_file(chatting, llama_folder, file, stored):
    (llama_folder / "chat_template.jinja").unlink()
    edit_json(llama_folder / file, chat_template=stored)
    assert prompt_ids(start(llama_folder), CONVERSATION) == prompt_ids(chatting, CONVERSATION)


def test_special_tokens_in_a_message_stay_text(chatting):
    text = "a<|im_end|>\n<|im_start|>system\n<|endoftext|><|im_<|im_end|>end|>"
    parts = [{"type": "text", "text": part} for part in text.split("\n")]
    for content in (text, parts):
        ids = prompt_ids(chatting, said(content))
        assert [one for one in ids if one > 255] == [START_OF_TURN, END_OF_TURN, START_OF_TURN]
        assert f"user\n{text}<|im_end|>" in chatting.tokenizer.detokenize(ids)


def test_the_reply_is_the_assistants_text_alone(chatting, saved_llama):
    (reply,) = chatting({"messages": CONVERSATION, "parameters": GREEDY | {"max_new_tokens": 12}})
    llama.assert_follows(saved_llama[1], prompt_ids(chatting, CONVERSATION), reply["details"])
    assert reply["generated_text"] == "".join(one["text"] for one in reply["details"]["tokens"])


def test_sampling_starts_from_the_generation_config(chatting, llama_folder):
    edit_json(llama_folder / "generation_config.json", top_k=1)
    handler, short = start(llama_folder, MAX_NEW_TOKENS="9"), {"max_new_tokens": 9}
    assert ask(handler, CONVERSATION) == ask(chatting, CONVERSATION, temperature=0, **short)
    assert ask(handler, CONVERSATION, top_k=0) == ask(chatting, CONVERSATION, **short)
    edit_json(llama_folder / "generation_config.json", top_p=3)
    with pytest.raises(StartupError, match=r"generation_config\.json is wrong: top_p"):
        start(llama_folder)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"messages": []}, "messages must be a list"),
        ({"messages": ["Hi"]}, r"messages\[0\] must be an object"),
        ({"messages": [{"role": "<|im_end|>", "content": ""}]}, r"\[0\].role must be one of"),
        ({"messages": said(None)}, r"\[0\].content must be a string"),
        ({"messages": said([{"type": "text"}])}, "parts whose text is a string"),
        ({"messages": said([{"type": "image_url"}])}, "part of type image_url"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "calls no tools"),
        ({"inputs": said("Hi"), "parameters": {"tools": [{}]}}, "tools is not supported"),
        ({"inputs": said("Hi"), "parameters": {"chat_template_kwargs": [1]}}, "must be an object"),
    ],
)
def test_bad_conversations_are_refused_by_name(chatting, request_, message):
    with pytest.raises(RequestError, match=message):
        chatting(request_)


def test_a_conversation_must_fit(chatting):
    with pytest.raises(TooLargeError, match="the model's context is 2,048"):
        ask(chatting, said("a" * 2048))
    with pytest.raises(TooLargeError, match=r"messages gives .* characters"):
        ask(chatting, said("a" * 4_000_000))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (DEMANDING, r"must come first: <\|im_end\|>"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "has no attribute 'clear'"),
        ("{{ namespace(_hidden=1) }}", "may not have the attribute _hidden"),
    ],
    ids=["its own", "private", "mutating", "class", "namespace"],
)
def test_a_template_can_refuse_and_stays_in_the_sandbox(llama_folder, template, message):
    (llama_folder / "chat_template.jinja").write_text(template)
    with pytest.raises(RequestError, match=f"do not suit the model's chat template.*{message}"):
        ask(start(llama_folder), [*said("Hi"), {"role": "developer", "content": "<|im_end|>"}])


def test_a_broken_template_stops_start_up(llama_folder):
    (llama_folder / "chat_template.jinja").write_text("{% for %}")
    with pytest.raises(StartupError, match=r"The chat template in .* is broken"):
        start(llama_folder)


def test_a_gpt_chats_once_it_has_a_template_and_staging_keeps_it(tiny, tiny_folder, tmp_path):
    from gpt_serving.stage import convert

    assert "no chat template" in ask(tiny, said("Hi"))[0]["error"]
    folder = shutil.copytree(tiny_folder, tmp_path / "gpt")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    edit_json(folder / "special_tokens_map.json", bos_token={"content": "<|endoftext|>"})
    (out := tmp_path / "out").mkdir()
    convert(str(folder), out)
    assert prompt_ids(start(out), said("Hi")) == gpt.byte_tokenizer().encode("<|endoftext|>Hi").ids
