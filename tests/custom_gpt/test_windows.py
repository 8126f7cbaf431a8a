"""A long prompt gives the tokens and the text that one call to the tokenizer gives."""

import functools
from unittest import mock

import pytest
from gpt_serving import windows
from huggingface_hub import hf_hub_download
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

WINDOW = 4096
UNITS = [
    "a",
    "я",
    "語",
    "😀",
    " ",
    "\n",
    "=",
    "12",
    "it's ",
    "Word, ",
    "<|endoftext|>",
    "\ufffd",
    "ab",
]
RUNS = st.lists(st.tuples(st.sampled_from(UNITS), st.sampled_from([1, 7, 1500, 5001])), max_size=7)


@functools.cache
def tokenizer(kind):
    if kind == "wordpiece":
        return Tokenizer.from_file(
            hf_hub_download("google-bert/bert-base-uncased", "tokenizer.json")
        )
    if kind == "llama":  # a space is put first, and what is unknown is spelt in bytes
        pieces = ["<s>", "▁", "a", "▁a", "aa", "aaaa", *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
        merges = [("▁", "a"), ("a", "a"), ("aa", "aa")]
        made = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        return made
    made = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    if kind == "gpt2 with a leading space":
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        made.post_processor = processors.ByteLevel(trim_offsets=True)
    return made


@pytest.mark.parametrize("kind", ["gpt2", "gpt2 with a leading space", "llama", "wordpiece"])
@settings(max_examples=25)
@given(RUNS)
@example([("a", 20_001)])
@example([("b", 1), ("😀", 9000)])
def test_windows_change_no_token_and_no_character(kind, runs):
    text, ours = "".join(unit * count for unit, count in runs), tokenizer(kind)
    expected = ours.encode(text).ids
    with mock.patch.object(windows, "WINDOW", WINDOW):
        assert windows.encode(ours, text).tolist() == expected
        assert windows.decode(ours.decode, expected) == ours.decode(expected)


@given(st.lists(st.sampled_from([64, 140, 235, 8582, 246, 222, 220, 50256]), max_size=200))
def test_ids_that_are_not_valid_text_decode_as_in_one_call(tokens):
    with mock.patch.object(windows, "WINDOW", 32):
        decode = tokenizer("gpt2").decode
        assert windows.decode(decode, tokens) == decode(tokens)


@pytest.mark.parametrize("kind", ["gpt2", "gpt2 with a leading space", "llama"])
@pytest.mark.parametrize("unit", ["a", "я", " ", "="])
def test_a_text_with_no_word_break_is_never_read_whole(kind, unit):
    watched = mock.Mock(wraps=tokenizer(kind))
    with mock.patch.object(windows, "WINDOW", WINDOW):
        windows.encode(watched, unit * 30_000)
    assert max(len(call.args[0][0]) for call in watched.encode_batch.call_args_list) < 2 * WINDOW
