"""Capping, planning and the choice of texts for the second pass."""

import functools
from string import ascii_letters
from unittest import mock

import numpy as np
import pytest
from advert_classifier.plan import Planner, padding_groups
from advert_classifier.tokens import ClassifierTokenizer, Text, Tokens, joined
from advert_classifier.two_passes import in_two_passes, uncertain
from advert_classifier.windows import cut, windows
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support.classifier import tiny

TOKENS = st.builds(
    lambda fill, length: Tokens(bytes([fill]) * 4 * length, bytes(length)),
    st.integers(0, 2),
    st.integers(1, 12),
)
PIECES = ["sql ", " ", "\0", "a", "é", "\n", "中", "x" * 99 + " ", "<pad>", ". ", "\u0301", "😀"]
LONG_TEXTS = st.lists(
    st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 7, 60, 127, 1100])), max_size=6
).map(lambda runs: "".join(piece * count for piece, count in runs)[:12_000])


@functools.cache
def tokenizer(kind, side="right"):
    made = ClassifierTokenizer(tiny(kind), None)
    made.pretrained.truncation_side, made._keeps_end = side, side == "left"
    return made


@functools.cache
def reference(kind, side):
    """Apart from ours, since a call that truncates changes a tokenizer's state."""
    return AutoTokenizer.from_pretrained(tiny(kind), truncation_side=side)


@given(st.lists(TOKENS), st.integers(1, 40))
def test_a_plan_computes_each_text_once_in_full_batches(texts, budget):
    planner = Planner(budget)
    batches, places = planner.add(texts, last=True), planner.places()
    flat = [tokens for batch in batches for tokens in batch]
    assert [flat[place] for place in places] == texts
    assert len(flat) == len(set(texts))
    assert [tokens.length for tokens in flat] == sorted(tokens.length for tokens in flat)
    sizes = [sum(tokens.length for tokens in batch) for batch in batches]
    assert all(size <= budget or len(b) == 1 for size, b in zip(sizes, batches, strict=True))
    assert all(size + b[0].length > budget for size, b in zip(sizes, batches[1:], strict=False))


@given(st.lists(st.lists(TOKENS), min_size=1), st.integers(1, 40))
def test_texts_that_come_in_parts_are_still_computed_once(parts, budget):
    planner, texts = Planner(budget), [tokens for part in parts for tokens in part]
    batches = [
        b for n, part in enumerate(parts, 1) for b in planner.add(part, last=n == len(parts))
    ]
    flat = [tokens for batch in batches for tokens in batch]
    assert [flat[place] for place in planner.places()] == texts and len(flat) == len(set(texts))
    assert all(sum(tokens.length for tokens in b) <= budget or len(b) == 1 for b in batches)


@given(st.lists(TOKENS, min_size=1), st.integers(0, 20))
def test_groups_waste_no_more_than_allowed(texts, waste):
    texts.sort(key=lambda tokens: tokens.length)
    groups = list(padding_groups(texts, waste))
    assert [tokens for group in groups for tokens in group] == texts
    assert len(groups) <= len({tokens.length for tokens in texts})
    assert all(sum(group[-1].length - t.length for t in group) <= waste for group in groups)


@pytest.mark.parametrize(
    ("kind", "side"),
    [("bert", "right"), ("roberta", "right"), ("xlm-roberta", "right"), ("bert", "left")],
)
@given(text=LONG_TEXTS, length=st.sampled_from([8, 128]))
@example(text=" " * 20_000 + "sql " * 300, length=128)
@example(text="sql " + "a" * 20_000 + " apply now", length=128)
@example(text="sql " * 100 + " " * 1600 + "x" * 150, length=128)
def test_capping_changes_no_token(kind, side, text, length):
    ours = tokenizer(kind, side)
    expected = reference(kind, side)(text, truncation=True, max_length=length)["input_ids"]
    assert joined(ours.encode([Text(text)], length))[0].tolist() == expected


@pytest.mark.parametrize(("kind", "side"), [("bert", "right"), ("bert", "left"), ("gpt2", "right")])
@given(first=st.integers(0, 30), second=st.integers(1, 30), length=st.integers(8, 40))
def test_pairs_are_cut_as_transformers_cuts_them(kind, side, first, second, length):
    ours = tokenizer(kind, side)
    pair = Text(" ".join(ascii_letters[:first]), " ".join(ascii_letters[-second:]))
    expected = reference(kind, side)(*pair, truncation=True, max_length=length)
    ids, types, _ = joined(ours.encode([pair], length))
    assert ids.tolist() == expected["input_ids"]
    assert types.tolist() == expected.get("token_type_ids", [0] * len(ids))


def test_truncation_and_padding_that_training_saved_change_no_token(tmp_path):
    saved, texts = AutoTokenizer.from_pretrained(tiny("bert")), [Text("sql " * 20), Text("sql")]
    saved("sql", truncation=True, max_length=4, padding="max_length")
    saved.save_pretrained(tmp_path)
    assert ClassifierTokenizer(tmp_path, None).encode(texts, 128) == tokenizer("bert").encode(
        texts, 128
    )


def test_little_of_a_huge_text_is_tokenized(monkeypatch):
    ours, seen = tokenizer("bert"), []
    tokenize = ours._ids
    monkeypatch.setattr(ours, "_ids", lambda texts: seen.extend(texts) or tokenize(texts))
    (tokens,) = ours.encode([Text("python and sql " * 1_000_000, "apply " * 1_000_000)], 128)
    assert tokens.length == 128 and sum(map(len, seen)) < 5000


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_word_that_spans_blocks_is_one_unknown_token(side):
    text = "sql " + "a" * 20_000 + " " * 20_000 + "apply now"
    with mock.patch("advert_classifier.tokens._BLOCK_CHARACTERS", 3000):
        found = joined(tokenizer("bert", side).encode([Text(text)], 128))[0]
    assert found.tolist() == reference("bert", side)(text)["input_ids"]


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta"])
@given(st.lists(st.sampled_from(["sql", "é中", "now.", "😀", "you know " * 40]), max_size=200))
def test_windows_hold_each_token_of_the_whole_text_once(kind, words):
    text = " ".join(words)
    with mock.patch("advert_classifier.tokens._BLOCK_CHARACTERS", 2000):
        found = [joined([one])[0].tolist() for one in windows(tokenizer(kind), Text(text), 50)]
    expected = reference(kind, "right")(text, add_special_tokens=False)["input_ids"]
    assert [token for window in found for token in window[1:-1]] == expected
    assert 0 < max(map(len, found)) <= 50


@given(st.integers(0, 200), st.integers(0, 200), st.integers(2, 40))
def test_a_pairs_windows_hold_every_token_at_a_linear_cost(first, second, room):
    sides = [list(range(first)), list(range(second))]
    found = cut(sides, room)
    assert all(len(one) + len(other) <= room for one, other in found)
    assert len(found) <= max(1, -(-max(first, second) // (room // 2)))
    assert (len(found) == 1) == (first + second <= room)
    for whole, parts in zip(sides, zip(*found, strict=True), strict=True):
        assert list(dict.fromkeys(token for part in parts for token in part)) == whole


def test_both_texts_of_a_pair_are_read_to_their_last_block():
    ours, pair = tokenizer("bert"), Text("sql " * 1200 + "apply", "you " * 2500 + "now")
    with mock.patch("advert_classifier.tokens._BLOCK_CHARACTERS", 2000):
        ids, types, _ = joined(list(windows(ours, pair, 50)))
    first, second = (ours.pretrained.convert_ids_to_tokens(ids[types == n]) for n in (0, 1))
    assert "apply" in first and "now" in second and second.count("you") >= 2500


def test_a_long_text_shares_no_batch_with_short_ones():
    texts = [Tokens(bytes(4 * length), bytes(length)) for length in (129, 5, 128, 300)]
    batches = Planner(1000).add(texts, last=True)
    assert [[tokens.length for tokens in batch] for batch in batches] == [[5, 128], [129, 300]]


def test_uncertain_rows_are_those_near_any_decision():
    logits = np.array([[9.0, -9, -9], [9, 8, -9], [9, 0.5, -9], [np.nan, 0, 0]])
    assert uncertain(logits, "softmax").tolist() == [False, True, False, True]
    assert uncertain(logits, "sigmoid").tolist() == [False, False, True, True]
    assert uncertain(np.array([[3.0] + [0.0] * 20]), "softmax").all(), "many small rivals"


@pytest.mark.parametrize(("unsure_every", "drafted", "exact"), [(5, 40, 8), (1, 10, 40)])
def test_a_model_that_is_seldom_sure_skips_most_of_the_first_pass(unsure_every, drafted, exact):
    seen = {"draft": [], "model": []}

    def scorer(name):
        def score(texts):
            seen[name] += texts
            return np.array(
                [[0.0, 9.0 * bool(n % unsure_every) + (name == "model")] for n in texts]
            )

        return score

    logits = in_two_passes(range(40), scorer("draft"), scorer("model"), "softmax")
    assert (len(seen["draft"]), len(seen["model"])) == (drafted, exact)
    assert logits[:, 1].tolist() == [9.0 if n % unsure_every else 1.0 for n in range(40)]
