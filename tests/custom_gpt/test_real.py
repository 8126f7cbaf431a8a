"""GPT-2 itself, whose outlier channels are what makes low precision hard."""

from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer

from bench.logits import served_logits
from shared.checkpoints.locating import locate
from support import gpt
from support.gpt import GPT2, ask, texts
from support.handlers import make_handler

VOCABULARY = 50257


@pytest.fixture(scope="module")
def folder():
    return locate(GPT2)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def model(folder):
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def passages(tokenizer, model):
    """Prose from Python's manual with transformers' logits over it, by the length of the prompt."""
    ids = torch.tensor(tokenizer.encode(" ".join(topics["objects"].split())).ids)
    batches = {4: ids[:240].view(8, 30), 64: ids[240:420].view(2, 90)}
    return {start: (rows, model(rows[:, :-1]).logits) for start, rows in batches.items()}


def test_float32_matches_transformers_and_the_plain_loop(folder, tokenizer, model, passages):
    handler = make_handler("custom_gpt", folder, DEVICE="cpu", DTYPE="float32")
    ids, expected = passages[4]
    served = served_logits(gpt.engine_of(handler).model.decoder, ids[:2, :16].tolist(), start=9)
    assert (served - expected[:2, 8:16]).abs().max() < 1e-3

    prompt = "Hello, I'm a language model,"
    rows = gpt.plain_tokens(model, tokenizer.encode(prompt).ids, VOCABULARY, length=14)
    reply = ask(handler, prompt, max_length=14, ignore_eos=True)
    assert texts(reply) == tokenizer.decode_batch(rows)

    texts_to_score = ["Le café 🙂 coûte 3 € à 東京.", "Le café 🙂 est bon, <|endoftext|> naïve"]
    replies = ask(handler, texts_to_score, decoder_input_details=True, max_new_tokens=0)
    for text, reply in zip(texts_to_score, replies, strict=True):
        ids = torch.tensor(tokenizer.encode(text).ids)
        exact = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
        found = [token["logprob"] for token in reply[0]["details"]["prefill"]]
        assert found == pytest.approx([None, *exact.flatten().tolist()], abs=0.002)


def test_the_default_scores_a_text_as_float32_does(folder, passages):
    handler = make_handler("custom_gpt", folder, DEVICE="cpu")
    for ids, logits in passages.values():
        replies = ask(handler, ids.tolist(), decoder_input_details=True, max_new_tokens=0)
        found = [[one["logprob"] for one in r[0]["details"]["prefill"][1:]] for r in replies]
        exact = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        assert (torch.tensor(found) - exact).abs().max() < 0.002


@pytest.mark.parametrize(
    ("dtype", "device"),
    [
        ("auto", "cpu"),
        ("int8", "cpu"),
        pytest.param("auto", "cuda", marks=pytest.mark.gpu),
        pytest.param("float16", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_default_precision_stays_close_to_float32(folder, passages, dtype, device):
    decoder = gpt.decoder(folder, VOCABULARY, dtype, device)
    divergences, losses = [], []
    for start, (ids, logits) in passages.items():
        served = served_logits(decoder, ids[:, :-1].tolist(), start)
        exact = logits[:, start - 1 :]
        # A repetition penalty depends on the logits' level, which the softmax hides.
        assert (served - exact).mean(-1).abs().median() < 1
        gap = exact.log_softmax(-1) - served.log_softmax(-1)
        divergences.append((exact.softmax(-1) * gap).sum(-1).mean())
        losses.append(gap.gather(2, ids[:, start:, None]).flatten())
    assert max(divergences) < 0.003
    assert abs(torch.cat(losses).mean().expm1()) < 0.01


def test_a_padded_vocabulary_with_no_tokenizer_takes_gpt2s(tmp_path):
    state = gpt.nano_state(gpt.reference(vocab_size=50304))
    state["lm_head.weight"] = state["lm_head.weight"].clone()
    state["lm_head.weight"][VOCABULARY:] *= 100
    gpt.save_nanogpt(tmp_path / "ckpt.pt", state, vocab_size=50304)
    reply = ask(make_handler("custom_gpt", tmp_path), "Hello world", details=True)
    assert [len(row) for row in gpt.token_ids(reply)] == [30] * 4
    assert max(map(max, gpt.token_ids(reply))) < VOCABULARY
