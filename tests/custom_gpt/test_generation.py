"""The loop, held to a plain uncached one and to transformers."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from support import gpt
from support.gpt import END, TOKENS, ask, plain_tokens, reference, texts, token_ids
from support.handlers import make_handler

TOKENIZER = gpt.byte_tokenizer()
PROMPTS = ["a", "Hello, wörld", "x" * 70, "a", "The prompt outgrows the block. " * 4]


def encode(text):
    return TOKENIZER.encode(text).ids


@pytest.mark.parametrize(
    ("prompt", "length", "sequences", "rule"),
    [
        ("Hello", 32, 4, {}),
        ("é<|endoftext|>語", 60, 7, {"temperature": 0.7, "top_k": 10}),
        ("a", 40, 1, {"temperature": 1.8, "top_k": 257, "seed": 7}),
        ("y" * 90, 110, 3, {}),
        ("The prompt outgrows the block. " * 4, 130, 2, {}),
    ],
)
def test_text_equals_a_plain_uncached_loop(tiny, prompt, length, sequences, rule):
    expected = plain_tokens(reference(), encode(prompt), TOKENS, length, sequences, **rule)
    reply = ask(
        tiny, prompt, max_length=length, num_return_sequences=sequences, ignore_eos=True, **rule
    )
    assert texts(reply) == TOKENIZER.decode_batch(expected)


@pytest.mark.gpu
def test_a_gpu_follows_the_rule_too(tiny_folder):
    handler = make_handler("custom_gpt", tiny_folder, DEVICE="cuda", DTYPE="float32")
    expected = plain_tokens(copy.deepcopy(reference()).cuda(), encode("Hello"), TOKENS, 110)
    reply = ask(handler, "Hello", max_length=110, ignore_eos=True)
    assert texts(reply) == TOKENIZER.decode_batch(expected)


def test_a_row_ends_at_end_of_text_and_the_others_go_on_unchanged(tiny):
    rule = {"temperature": 3, "top_k": 257}
    rows = [row[1:] for row in plain_tokens(reference(), encode("a"), TOKENS, 60, 16, **rule)]
    reply = ask(tiny, "a", max_length=60, num_return_sequences=16, details=True, **rule)
    assert token_ids(reply) == [row[: row.index(END) + 1] if END in row else row for row in rows]
    reasons = [one["details"]["finish_reason"] for one in reply]
    assert reasons == ["eos_token" if END in row else "length" for row in rows]
    assert len(set(reasons)) == 2


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("rule", [{"do_sample": False}, {"seed": 5, "stop": list("aeiou")}])
def test_a_batch_equals_each_alone(tiny_folder, dtype, rule):
    handler = make_handler("custom_gpt", tiny_folder, DEVICE="cpu", DTYPE=dtype)
    request = {"max_new_tokens": 30, "num_return_sequences": 3, **rule}
    alone = [ask(handler, prompt, **request) for prompt in PROMPTS]
    assert ask(handler, PROMPTS, **request) == alone
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda prompt: ask(handler, prompt, **request), PROMPTS)) == alone


def test_a_prompt_is_computed_once_and_finished_rows_are_dropped(tiny):
    decoder = gpt.engine_of(tiny).model.decoder
    with (
        mock.patch.object(decoder, "prefill", wraps=decoder.prefill) as prompt,
        mock.patch.object(decoder.torch_decoder, "step", wraps=decoder.torch_decoder.step) as step,
    ):
        reply = ask(tiny, ["a", "bcd"], stop=list("aeiou"), details=True)
    lengths = [len(row) for one in reply for row in token_ids(one)]
    assert prompt.call_count == 2
    assert step.call_count == max(lengths) - 1 > min(lengths)
    assert sum(len(call.args[0]) for call in step.call_args_list) == sum(lengths) - len(lengths)


def test_a_small_cache_budget_is_kept_and_changes_no_text(tiny, tiny_folder):
    handler = make_handler(
        "custom_gpt", tiny_folder, DEVICE="cpu", DTYPE="float32", CACHE_MEGABYTES="1"
    )
    engine, request = gpt.engine_of(handler), {"num_return_sequences": 30, "max_new_tokens": 9}
    step, reserved = engine.step, []

    def watched():
        step()
        reserved.append(engine.stats.cache_bytes)

    with mock.patch.object(engine, "step", watched):
        assert ask(handler, PROMPTS[:3], **request) == ask(tiny, PROMPTS[:3], **request)
    assert 2**19 < max(reserved) <= 2**20


def test_greedy_with_a_repetition_penalty_matches_transformers(tiny):
    ids = torch.tensor([encode("Hello")])
    expected = reference().generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=30,
        repetition_penalty=1.5,
        suppress_tokens=list(range(TOKENS, 320)),
    )
    request = {"max_new_tokens": 30, "temperature": 0, "details": True}
    reply = ask(tiny, "Hello", repetition_penalty=1.5, **request)
    assert token_ids(reply) == [expected[0, 5:].tolist()] * 4
    assert token_ids(ask(tiny, "Hello", **request)) != token_ids(reply)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.4), (-1, 0.5)])
def test_openai_penalties_and_log_probabilities_follow_their_definitions(tiny, presence, frequency):
    prompt, expected, log_probabilities = encode("Hello"), [], []
    for _ in range(25):
        scores = reference()(torch.tensor([prompt + expected])).logits[0, -1, :TOKENS]
        plain = scores.log_softmax(-1)
        for token, count in Counter(expected).items():
            scores[token] -= presence + frequency * count
        expected.append(int(scores.argmax()))
        log_probabilities.append(float(plain[expected[-1]]))
    request = {"max_new_tokens": 25, "do_sample": False, "details": True, "ignore_eos": True}
    reply = ask(tiny, "Hello", presence_penalty=presence, frequency_penalty=frequency, **request)
    assert token_ids(reply)[0] == expected != token_ids(ask(tiny, "Hello", **request))[0]
    given_back = [token["logprob"] for token in reply[0]["details"]["tokens"]]
    assert given_back == pytest.approx(log_probabilities, abs=1e-4)


def test_top_k_and_top_p_set_how_many_tokens_can_come(tiny):
    def seen(**rule):
        request = {"max_new_tokens": 1, "num_return_sequences": 64, "temperature": 100}
        replies = (ask(tiny, "a", details=True, seed=seed, **request, **rule) for seed in range(9))
        return {row[0] for reply in replies for row in token_ids(reply)}

    assert len(seen()) == 50
    assert len(seen(top_k=10, top_p=0.45)) == 5
    assert len(seen(top_k=0)) > 200
    assert max(seen(top_k=0)) < TOKENS
