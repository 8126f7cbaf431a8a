"""Log-probabilities, logit_bias and the tokenizer, held to transformers."""

import itertools
import shutil
import threading
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shared.errors import RequestError
from support import gpt
from support.gpt import END, TOKENS, ask, byte_tokenizer, reference, token_ids
from support.gpu import as_on_a_gpu
from support.handlers import make_handler

# Some share an opening, one is another's opening, one comes twice, and one fills the block.
PROMPTS = [
    "The cat sat on a mat",
    "é語🙂",
    "The cat sat",
    "The cat ran",
    "T",
    "x" * 96,
    "The cat ran",
]
SCORE = {"decoder_input_details": True, "num_return_sequences": 1, "max_new_tokens": 0}


def ids(text):
    return byte_tokenizer().encode(text).ids


def expected_logprobs(tokens):
    """[positions, vocabulary]: row n is for the token after the nth."""
    return reference()(torch.tensor([tokens])).logits[0, :, :TOKENS].log_softmax(-1)


def assert_scores_match(handler, tolerance, **parameters):
    replies = ask(handler, PROMPTS, **SCORE | parameters)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        tokens = ids(prompt)
        expected = expected_logprobs(tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
        for sequence in reply:
            prefill = sequence["details"]["prefill"]
            assert [token["id"] for token in prefill] == tokens
            assert "".join(token["text"] for token in prefill) == prompt
            found = [token["logprob"] for token in prefill]
            assert found == pytest.approx([None, *expected], abs=tolerance)


@pytest.mark.parametrize("more", [{}, {"max_new_tokens": 3, "num_return_sequences": 2}])
def test_prompt_logprobs_match_transformers(tiny, more):
    assert_scores_match(tiny, 1e-4, **more)


def test_the_8_bit_kernels_score_closely_in_runs_of_a_prompt(tiny_folder):
    handler = make_handler("custom_gpt", tiny_folder, DEVICE="cpu", DTYPE="int8")
    assert gpt.engine_of(handler).model.decoder.description == "8-bit kernels"
    with mock.patch("shared.models.decoder._PROMPT_CHUNK", 7):
        assert_scores_match(handler, 0.2)


def test_the_default_scores_in_float32_and_goes_on_in_8_bits(tiny_folder):
    from gpt_serving.checkpoint import GPTCheckpoint

    handler = make_handler("custom_gpt", tiny_folder, DEVICE="cpu")
    assert gpt.engine_of(handler).model.decoder.description == "8-bit kernels"
    readers, read = set(), GPTCheckpoint.tensor

    def watched(checkpoint, name):
        readers.add(threading.current_thread())
        return read(checkpoint, name)

    with mock.patch.object(GPTCheckpoint, "tensor", watched):
        ask(handler, "Hello", details=True, top_n_tokens=2)
        assert not readers
        assert_scores_match(handler, 1e-4)
        assert_scores_match(handler, 1e-4, max_new_tokens=3, num_return_sequences=2)
    assert len(readers) == 1 and readers.pop().name != "model"

    reply = ask(handler, PROMPTS[0], **SCORE | {"max_new_tokens": 6, "ignore_eos": True})
    (new,), start = token_ids(reply), len(PROMPTS[0]) - 1
    expected = expected_logprobs(ids(PROMPTS[0]) + new)[range(start, start + 6), new]
    found = [token["logprob"] for token in reply[0]["details"]["tokens"]]
    assert found == pytest.approx(expected.tolist(), abs=0.2)


def test_scores_never_come_from_weights_that_replaced_the_served_ones(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "run")
    early, late = (make_handler("custom_gpt", folder, DEVICE="cpu") for _ in range(2))
    assert_scores_match(early, 1e-4)
    gpt.save_bare(folder, gpt.nano_state(reference(bias=False)), n_head=4)
    assert_scores_match(early, 1e-4)
    assert "has changed on disk" in ask(late, "Hello", **SCORE)[0]["error"]
    assert ask(late, "Hello") == ask(early, "Hello")


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_no_mix_of_short_prompts_fails_a_batch(tiny_folder, dtype, logged):
    handler = make_handler("custom_gpt", tiny_folder, DEVICE="cpu", DTYPE=dtype)
    lists = [["a", "b"], ["a", "a", "ab", "b", "abc"], ["x" * 96, "x"]]
    for prompts, new, scored, count in itertools.product(lists, (0, 1, 2), (True, False), (1, 3)):
        parameters = {"max_new_tokens": new, "num_return_sequences": count, "top_n_tokens": 1}
        replies = ask(handler, prompts, decoder_input_details=scored, **parameters)
        found = [[len(one["details"]["prefill"]) for one in reply] for reply in replies]
        assert found == [[len(prompt) * scored] * count for prompt in prompts]
    assert not [line for line in logged if "failed" in line]


def test_a_gpu_scores_one_packed_batch_a_block_at_a_time(tiny, tiny_folder):
    from gpt_serving.scoring import PromptScorer

    blocks, score = [], PromptScorer.__call__

    def watched(scorer, logits):
        blocks.append(len(logits))
        score(scorer, logits)

    greedy = {"temperature": 0, "max_new_tokens": 4, "top_n_tokens": 3, "logit_bias": {"70": 4}}
    with as_on_a_gpu(), mock.patch("shared.models.torch_decoder._LOGITS_BLOCK", 20):
        # Without the original's draws, steps are captured in float32 too.
        with mock.patch("gpt_serving.engine._draw_as_the_original", None):
            handler = make_handler("custom_gpt", tiny_folder, DEVICE="cpu", DTYPE="float32")
        with mock.patch.object(PromptScorer, "__call__", watched):
            assert_scores_match(handler, 1e-4)
        captured = ask(handler, "Hello", **greedy)
    assert blocks == [20] * 7 + [19]
    assert gpt.engine_of(handler).runner.reads_late
    plain = ask(tiny, "Hello", **greedy)
    assert token_ids(captured) == token_ids(plain)
    tops = [itertools.chain(*reply[0]["details"]["top_tokens"]) for reply in (captured, plain)]
    assert [one["id"] for one in tops[0]] == [one["id"] for one in tops[1]]


def test_a_shared_opening_runs_once_and_only_within_a_request(tiny):
    decoder = gpt.engine_of(tiny).model.decoder
    prompts = [f"{'A question? ' * 5}{answer}" for answer in ("yes", "no")]
    for _ in range(2):
        with mock.patch.object(decoder, "prefill", wraps=decoder.prefill) as prefill:
            ask(tiny, [prompts[0], "other", prompts[1]], **SCORE | {"max_new_tokens": 1})
        assert [len(call.args[0][0]) for call in prefill.call_args_list] == [62, 4, 5]


def test_top_tokens_are_the_models_own_whatever_shares_the_step(tiny):
    others = tiny.complete(["b"], {"top_n_tokens": 9, "max_new_tokens": 8000, "ignore_eos": True})
    reply = ask(tiny, "Hello", top_n_tokens=3, max_new_tokens=6, repetition_penalty=2)
    others.cancel()
    for sequence, tokens in zip(reply, token_ids(reply), strict=True):
        expected = expected_logprobs(ids("Hello") + tokens)[4:-1].topk(3)
        top = sequence["details"]["top_tokens"]
        assert [[one["id"] for one in row] for row in top] == expected.indices.tolist()
        found = torch.tensor([[one["logprob"] for one in row] for row in top])
        assert torch.allclose(found, expected.values, atol=1e-4)


def test_logit_bias_is_added_before_the_choice_and_is_not_reported(tiny):
    expected = expected_logprobs(ids("Hello"))[-1]
    (best, second), (first_id, second_id) = (part.tolist() for part in expected.topk(2))

    def first_token(bias):
        reply = ask(tiny, "Hello", temperature=0, max_new_tokens=1, details=True, logit_bias=bias)
        return reply[0]["details"]["tokens"][0]

    assert first_token({str(second_id): best - second - 0.01})["id"] == first_id
    lifted = first_token({str(second_id): best - second + 0.01})
    assert (lifted["id"], lifted["logprob"]) == (second_id, pytest.approx(second, abs=1e-4))
    assert first_token({first_id: -100})["id"] == second_id
    assert first_token(None)["id"] == first_id
    sampled = ask(tiny, "Hello", details=True, logit_bias={"7": 100, "9": 100})
    assert set(itertools.chain(*token_ids(sampled))) == {7, 9}


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        ("x" * 97, SCORE, "at most 96 at once. Score it in windows"),
        (["x" * 96] * 99, SCORE | {"top_n_tokens": 20, "num_return_sequences": 64}, "2,500,000"),
        ("a", {"top_n_tokens": 21}, "between 0 and 20"),
        ("a", {"logit_bias": [1]}, "logit_bias must be an object"),
        ("a", {"logit_bias": {"cat": 1}}, "keyed by token ids"),
        ("a", {"logit_bias": {"257": 1}}, "between 0 and 256"),
        ("a", {"logit_bias": {"1": 101}}, "between -100 and 100"),
    ],
)
def test_refusals(tiny, inputs, parameters, message):
    assert message in ask(tiny, inputs, **parameters)[0]["error"]


def test_a_container_that_cannot_stream_says_so(tiny):
    with pytest.raises(RequestError, match="deploy --server"):
        tiny({"inputs": "a", "stream": True})


@settings(max_examples=25)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), min_size=1, max_size=20))
def test_each_token_has_the_offset_of_the_character_that_it_starts_in(tiny, text):
    (piece,) = tiny.complete([text], SCORE)
    tokens = list(piece.tokens)
    assert "".join(token.text for token in tokens) == piece.text == text
    assert [token.offset for token in tokens] == [
        start for start, _ in byte_tokenizer().encode(text).offsets
    ]


def test_tokenizing_is_undone_and_names_are_distinct(tiny):
    text = "é<|endoftext|>"
    tokens = list(tiny.tokenizer.tokenize(text))
    assert tokens == [*ids("é"), END] and tiny.tokenizer.detokenize(tokens) == text
    name = gpt.engine_of(tiny).model.tokenizer.name
    assert [*map(name, tokens)] == ["bytes:\\xc3", "bytes:\\xa9", "<|endoftext|>"]
    assert len({*map(name, range(TOKENS))}) == TOKENS


@pytest.mark.parametrize(("length", "new"), [(50, 1), (200, 3)])
def test_a_prompts_cache_is_not_copied_to_slots_that_take_no_step(tiny, length, new):
    from shared.generation.dense_cache import TorchCache

    lengths, insert = [], TorchCache.insert

    def watched(cache, slot, prompt):
        lengths.append(prompt.cache.shape[2])
        insert(cache, slot, prompt)

    with mock.patch.object(TorchCache, "insert", watched):
        reply = ask(tiny, "x" * length, max_new_tokens=new, ignore_eos=True, details=True)
    assert set(lengths) == {1}
    rows = gpt.plain_tokens(reference(), ids("x" * length), TOKENS, length + new)
    assert token_ids(reply) == [row[length:] for row in rows]
