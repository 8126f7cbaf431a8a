"""The whole text counts: in one pass up to the model's limit, and past it in windows."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from advert_classifier import packed
from advert_classifier.tokens import ClassifierTokenizer
from numpy.testing import assert_allclose

from shared.cancellation import Cancellation
from support.classifier import SST2, reference, reference_logits, scores, start, tiny
from support.gpu import as_on_a_gpu

# In the tiny WordPiece and Unigram vocabularies each word is one token, and a pass holds 200.
WORDS = (["you", "know", "python"] * 50 + ["apply", "now"] * 75) * 2 + ["we", "offer", "free"] * 100
LONG = " ".join(WORDS)  # 900 tokens, so five windows of 180
WINDOWS = [" ".join(WORDS[start : start + 180]) for start in range(0, 900, 180)]
PRAISE = "The team is friendly and I liked the office. "
COMPLAINT = "The pay is poor and the managers are rude. "


@pytest.fixture(scope="module")
def handler():
    return start(tiny())


def test_complaint_after_praise_counts_with_a_real_model_in_8_bits():
    handler = start(SST2, DTYPE="auto")
    one_pass = PRAISE * 12 + COMPLAINT * 20
    expected = reference(SST2, [one_pass])
    assert expected[0, 1] < 0.1
    assert_allclose(scores(handler, one_pass), expected, atol=0.04)
    assert scores(handler, one_pass, max_length=128)[0, 1] > 0.99
    assert scores(handler, PRAISE * 46 + COMPLAINT * 78)[0, 1] == pytest.approx(1 / 3, abs=0.04)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("bert", "torch"), ("xlm-roberta", "onnx"), ("electra", "torch"), ("longformer", "torch")],
)
def test_a_score_is_the_mean_of_the_windows(kind, backend):
    weights = tiny(kind, **({"attention_window": 8} if kind == "longformer" else {}))
    full = " ".join(["you"] * (196 if kind == "longformer" else 198))  # it just fits one pass
    inputs = ["apply", LONG, full, LONG, f"{full} {full}"]
    short = reference(weights, ["apply", full])
    mean = reference(weights, WINDOWS).mean(0)
    assert np.abs(mean - reference(weights, WINDOWS[:1])).max() > 0.002
    expected = [short[0], mean, short[1], mean, short[1]]
    assert_allclose(scores(start(weights, BACKEND=backend), inputs), expected, atol=1e-4)


def test_windows_in_the_rows_that_a_gpu_captures(monkeypatch):
    monkeypatch.setattr("advert_classifier.captured.GPU_TOKENS", 1024)
    with as_on_a_gpu():
        found = scores(start(tiny()), LONG)
    assert_allclose(found[0], reference(tiny(), WINDOWS).mean(0), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "asked", "combine"),
    [
        ({"problem_type": "multi_label_classification"}, None, lambda x: x.sigmoid().amax(0)),
        ({"num_labels": 1, "problem_type": "regression"}, None, lambda x: x.mean(0)),
        ({"num_labels": 1}, None, lambda x: x.sigmoid().mean(0)),
        ({}, "none", lambda x: x.mean(0)),
    ],
)
def test_each_head_combines_its_windows(changes, asked, combine):
    weights = tiny(**changes)
    found = scores(start(weights), LONG, function_to_apply=asked)
    assert_allclose(found[0], combine(reference_logits(weights, WINDOWS)), atol=1e-4)


@pytest.mark.parametrize(("short", "long"), [("text", "text_pair"), ("text_pair", "text")])
def test_the_short_text_of_a_pair_is_in_every_window(handler, short, long):
    pair, windows = {short: "sql", long: LONG}, [{short: "sql", long: one} for one in WINDOWS]
    assert_allclose(scores(handler, pair)[0], reference(tiny(), windows).mean(0), atol=1e-4)
    reranker = tiny(num_labels=1)
    best = torch.sigmoid(reference_logits(reranker, windows)).amax(0)
    assert_allclose(scores(start(reranker), pair)[0], best, atol=1e-4)


def test_a_long_sentence_of_an_advert_counts_whole(handler):
    ((sentence,),) = handler({"inputs": LONG, "parameters": {"split_sentences": True}})
    found = [entry["score"] for entry in sentence["scores"]]
    assert_allclose(found, reference(tiny(), WINDOWS).mean(0), atol=1e-4)


def test_words_after_any_number_of_blanks_count(handler):
    sparse = ("you" + " " * 10_000) * 30 + "apply now " * 20
    expected = reference(tiny(), [" ".join(sparse.split())])
    assert_allclose(scores(handler, sparse), expected, atol=1e-4)
    assert_allclose(scores(handler, sparse, max_length=128), expected, atol=1e-4)


def test_a_model_with_a_huge_limit_still_gets_windows(monkeypatch):
    monkeypatch.setattr("advert_classifier.scoring._LONGEST_WINDOW", 92)
    handler, halves = start(tiny()), ["you know python " * 30, "apply now " * 45]
    assert_allclose(scores(handler, "".join(halves))[0], reference(tiny(), halves).mean(0), 0, 1e-4)
    whole = scores(handler, "".join(halves), max_length=200)
    assert_allclose(whole, reference(tiny(), ["".join(halves)]), atol=1e-4)


@pytest.fixture
def huge(monkeypatch):
    """A text of a hundred blocks, and the sizes of the parts that have been tokenized."""
    monkeypatch.setattr("advert_classifier.tokens._BLOCK_CHARACTERS", 4000)
    monkeypatch.setattr("advert_classifier.scoring._WINDOW_TOKENS_HELD", 4000)
    read, tokenize = [], ClassifierTokenizer._ids
    monkeypatch.setattr(
        ClassifierTokenizer,
        "_ids",
        lambda self, texts: read.extend(map(len, texts)) or tokenize(self, texts),
    )
    return " ".join(map(str, range(100_000, 157_000))), read


def test_a_huge_text_is_read_as_it_is_scored_lets_others_pass_and_can_be_dropped(
    handler, huge, monkeypatch
):
    (text, read), call = huge, Cancellation()
    running, queued, batches = threading.Event(), threading.Event(), []
    run, submit = packed.PackedModel.__call__, handler._worker.submit

    def run_once_the_other_is_queued(model, batch):
        running.set()
        assert queued.wait(20)
        batches.append([tokens.length for tokens in batch])
        if batches[-1] == [4]:
            call.cancel()
        return run(model, batch)

    def submit_and_tell(items, owner):
        futures = submit(items, owner)
        if threading.current_thread() is threading.main_thread():
            queued.set()
        return futures

    monkeypatch.setattr(packed.PackedModel, "__call__", run_once_the_other_is_queued)
    monkeypatch.setattr(handler._worker, "submit", submit_and_tell)
    monkeypatch.setattr(handler._scorer, "_token_budget", 400)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(call.run, lambda: handler({"inputs": text}))
        assert running.wait(20)
        assert len(handler({"inputs": "apply now"})) == 1
        assert isinstance(long.exception(20), CancelledError)
    assert batches.index([4]) <= 2
    assert max(read) < 5000 and sum(read) < len(text) / 10
