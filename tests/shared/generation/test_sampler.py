"""The batched sampler, held to transformers' processors and to the definitions."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from shared.generation.sampler import Sampler, largest
from shared.generation.sequence import LARGEST_SEED, SamplingParams, Sequence
from shared.generation.stages import Stages
from shared.generation.state import SlotState
from shared.runtime.device import Runtime
from shared.settings import Settings

CPU = torch.device("cpu")
STOP = 2


def random_scores(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * 3


def state_of(slots, vocabulary):
    """Each slot is its parameters, its prompt and its sequence."""
    runtime = Runtime(CPU, torch.float32, False, 1, Settings())
    state = SlotState.blank(len(slots), 1, 32, 33, vocabulary, runtime)
    starts = [
        (SimpleNamespace(params=params, prompt_tokens=prompt), said, len(prompt + said.tokens))
        for params, prompt, said in slots
    ]
    state.insert([*range(len(slots))], starts)
    return state


def draw(scores, params, captured=False, first=0):
    slots = [(one, [0], Sequence(first + index)) for index, one in enumerate(params)]
    state = state_of(slots, scores.shape[1])
    stages = Stages.union(Stages.of(one, on_cpu=not captured) for one in params)
    history = state.history if stages.history else None
    return Sampler([STOP], CPU).sample(scores[:, None].clone(), history, state, stages).tokens[:, 0]


@pytest.mark.parametrize("gap", [1, 700], ids=["4 tokens", "among thousands"])
@pytest.mark.parametrize(
    ("top_k", "top_p", "shares"),
    [
        (0, 1, [0.15, 0.5, 0.05, 0.3]),
        (99, 1, [0.15, 0.5, 0.05, 0.3]),
        (2, 1, [0, 0.625, 0, 0.375]),
        (0, 0.7, [0, 0.625, 0, 0.375]),
        (2, 0.6, [0, 1, 0, 0]),
        (0, 0, [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(top_k, top_p, shares, gap):
    scores = torch.full((2000, 3 * gap + 1), -torch.inf)
    scores[:, ::gap] = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()
    params = SamplingParams(1, temperature=1, top_k=top_k, top_p=top_p, seed=LARGEST_SEED)
    drawn = draw(scores, [params] * 2000)
    assert not (drawn % gap).any()
    seen = (drawn // gap).bincount(minlength=4) / 2000
    assert seen.tolist() == pytest.approx(shares, abs=0.03)
    assert (seen == 0).tolist() == [share == 0 for share in shares]


RULES = st.builds(
    SamplingParams,
    st.just(1),
    temperature=st.sampled_from([0, 1e-300, 0.3, 1, 2]),
    top_k=st.sampled_from([0, 1, 7, 50, 10**6]),
    top_p=st.sampled_from([0, 0.5, 0.9, 1]),
    seed=st.integers(0, LARGEST_SEED),
)


@given(st.lists(RULES, min_size=1, max_size=5), st.sampled_from([9, 300, 9001]))
def test_a_draw_is_the_same_alone_in_a_batch_and_in_a_captured_step(params, vocabulary):
    scores = random_scores(len(params), vocabulary, seed=len(params))
    alone = [int(draw(scores[[n]], [one], first=n)) for n, one in enumerate(params)]
    assert draw(scores, params).tolist() == draw(scores, params, captured=True).tolist() == alone
    for row, one, token in zip(scores.split(1), params, alone, strict=True):
        kept = row / (1 if one.greedy else one.temperature)
        if top_k := 1 if one.greedy else one.top_k:
            kept = transformers.TopKLogitsWarper(top_k)(None, kept)
        assert transformers.TopPLogitsWarper(one.top_p)(None, kept)[0, token] > -torch.inf


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("other", [{}, {"temperature": 1, "top_k": 50}], ids=["greedy", "top 50"])
def test_a_draw_from_every_token_beside_a_narrower_one_sorts_nothing(monkeypatch, other, captured):
    monkeypatch.setattr("shared.generation.sampler._sorted", None)
    scores = random_scores(1, 9001).expand(200, -1)
    params = [SamplingParams(1, **other), SamplingParams(1, temperature=5)] * 100
    ranks = (scores > scores.gather(1, draw(scores, params, captured)[:, None])).sum(1)
    assert ranks[::2].max() < other.get("top_k", 1) and ranks[1::2].median() > 1000


TOKENS = st.lists(st.integers(0, 4), max_size=12)
PENALTIES = st.builds(
    SamplingParams,
    st.just(16),
    min_new_tokens=st.integers(0, 8),
    repetition_penalty=st.sampled_from([1, 0.7, 1.3]),
    presence_penalty=st.sampled_from([0, 0.5]),
    frequency_penalty=st.sampled_from([0, -0.25]),
    no_repeat_ngram_size=st.integers(0, 4),
)


@given(st.lists(st.tuples(PENALTIES, TOKENS.filter(bool), TOKENS), min_size=1, max_size=4))
def test_each_slot_gets_its_own_penalties(slots):
    scores = random_scores(len(slots), 6)
    state = state_of([(params, prompt, Sequence(0, said)) for params, prompt, said in slots], 6)
    found = scores[:, None].clone()
    Sampler([STOP], CPU).process(found, state.history, state, Stages())
    for (params, prompt, said), expected, row in zip(slots, scores.split(1), found, strict=True):
        ids = torch.tensor([prompt + said])
        penalty = float(params.repetition_penalty)
        expected = transformers.RepetitionPenaltyLogitsProcessor(penalty)(ids, expected)
        if size := params.no_repeat_ngram_size:
            expected = transformers.NoRepeatNGramLogitsProcessor(size)(ids, expected)
        for token in set(said):
            uses = said.count(token)
            expected[0, token] -= params.presence_penalty + params.frequency_penalty * uses
        if len(said) < params.min_new_tokens:
            expected[0, STOP] = -torch.inf
        torch.testing.assert_close(row, expected)


@given(st.integers(1, 9000), st.integers(1, 60))
def test_largest_is_topk(size, count):
    scores = random_scores(2, 3, size, seed=size)
    scores[1, :, -1] = 99
    best, tokens = largest(scores, count, on_cpu=True)
    assert best.equal(scores.topk(min(count, size)).values)
    assert scores.gather(2, tokens).equal(best)
