import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared.runtime.sampling import LARGEST_SEED, Sampler, Sampling, largest, penalize_counts

CPU = torch.device("cpu")


def random_scores(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * 3


@pytest.mark.parametrize(("temperature", "top_k"), [(1, 50), (0.6, 5), (1.7, 400)])
def test_draws_follow_the_plain_rule_whichever_sequences_are_left(temperature, top_k):
    rule = Sampling(temperature, top_k, seed=42)
    everyone, some = Sampler(rule, CPU, 4), Sampler(rule, CPU, 4)
    generator = torch.Generator().manual_seed(42)
    for scores in random_scores(20, 4, 9001):
        weights, tokens = (scores / temperature).softmax(-1).topk(top_k)
        expected = tokens.gather(1, torch.multinomial(weights, 1, generator=generator))[:, 0]
        assert everyone.draw(scores, range(4)).equal(expected)
        assert some.draw(scores[[3, 1]], [3, 1]).equal(expected[[3, 1]])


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
def test_tokens_come_as_often_as_they_should(top_k, top_p, shares):
    scores = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(4000, -1)
    drawn = Sampler(Sampling(1, top_k, top_p, LARGEST_SEED), CPU, 4000).draw(scores, range(4000))
    seen = drawn.bincount(minlength=4) / 4000
    assert seen.tolist() == pytest.approx(shares, abs=0.03)
    assert (seen == 0).tolist() == [share == 0 for share in shares]


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-4])
def test_a_cold_sampler_takes_the_best(temperature):
    scores = random_scores(1, 100)
    assert Sampler(Sampling(temperature), CPU).draw(scores).item() == scores.argmax()


def test_without_a_seed_each_sampler_differs():
    first, second = (
        Sampler(Sampling(), CPU, 40).draw(torch.zeros(40, 50), range(40)) for _ in "ab"
    )
    assert not first.equal(second)


@given(st.integers(1, 9000), st.integers(1, 60))
def test_largest_is_topk(size, count):
    scores = random_scores(2, size, seed=size)
    scores[1, -1] = 99
    best, tokens = largest(scores, count)
    assert best.equal(scores.topk(min(count, size)).values)
    assert scores.gather(1, tokens).equal(best)


def test_presence_counts_once_and_frequency_each_time():
    scores = torch.zeros(2, 4)
    penalize_counts(scores, [[1, 3, 1, 1], []], presence=0.5, frequency=0.25)
    assert scores.tolist() == [[0, -1.25, 0, -0.75], [0, 0, 0, 0]]
